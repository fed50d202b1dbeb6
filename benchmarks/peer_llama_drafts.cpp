// llama.cpp's "ngram-cache" drafts for ctypes, called as its server calls them. Of its kinds, this is the one that
// also learns from earlier answers.
#include <algorithm>

#include "ngram-cache.h"

static common_ngram_cache request, earlier, none;
static size_t seen;

extern "C" void catch_up(const llama_token *tokens, int count) {
    std::vector<llama_token> all(tokens, tokens + count);
    common_ngram_cache_update(request, LLAMA_NGRAM_MIN, LLAMA_NGRAM_MAX, all, count - seen, false);
    seen = count;
}

extern "C" int draft(const llama_token *tokens, int count, llama_token *out, int most) {
    catch_up(tokens, count);
    std::vector<llama_token> all(tokens, tokens + count), found{all.back()};
    common_ngram_cache_draft(all, found, most, LLAMA_NGRAM_MIN, LLAMA_NGRAM_MAX, request, earlier, none);
    return std::copy(found.begin() + 1, found.end(), out) - out;
}

extern "C" void finish(const llama_token *tokens, int count) {
    catch_up(tokens, count);
    common_ngram_cache_merge(earlier, request);
    request.clear();
    seen = 0;
}
