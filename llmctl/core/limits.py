"""Every limit on what llmctl accepts."""

MIB = 1 << 20

# One request
STOP_STRINGS = 64
STOP_STRING_CHARS = 1024
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
CACHE_SALT_CHARS = 1024
TEXT_TOKENS = 500_000  # Whatever the context: tokenizing takes hundreds of bytes a token.

# Images
IMAGES = 32  # In one request, its earlier turns included.
IMAGE_BYTES = 20 * MIB
IMAGE_PIXELS = 65_000_000
IMAGE_BODY_BYTES = 28 * MIB  # Of a request's images in base64, beside BODY_BYTES for the rest.
IMAGE_CACHE_BYTES = 128 * MIB  # What the vision tower made of the latest images.
WAITING_IMAGE_BYTES = 256 * MIB  # Of resized pictures that wait for the tower. Any beyond are resized again then.
IMAGE_LAYOUTS = 1024  # Images whose tokens are remembered.
IMAGE_RETRY_SECONDS = 60  # After the vision tower failed to load.

# Model and adapter folders
TENSOR_HEADER_BYTES = 100 * MIB
UNMAPPED_PICKLE_BYTES = 512 * MIB  # A larger pickle is memory-mapped.
SIDE_FILE_BYTES = 256 * MIB
SETTINGS_FILE_BYTES = MIB  # llmctl.toml, .env.tune and a trainer's YAML, whose parsers are slow.
YAML_VALUES = 100_000  # With each alias written out.
SCANNED_FOLDERS = 20_000
SCAN_DEPTH = 6
MODEL_LAYERS = 1024  # A config that claims more is not described.
MODEL_EXPERTS = 65_536  # In all its layers.
HUB_WAIT_SECONDS = 10

# Finding out how an adapter was trained
CONFIG_FOLDERS = 200  # Folders that are searched for its config.
CONFIG_DEPTH = 3  # Levels that the search goes into configs/ and the like.
CONFIG_FILES = 1000
FOUND_CONFIG_BYTES = 64 << 10
ROW_FILES = 16  # Files of rows that are read for the system prompt that they share.
SYSTEM_ROWS = 500  # Rows that are read of each such file.
SIBLING_RUNS = 32  # Folders beside a final save that are searched for its checkpoints.

# Reading its script or notebook
SCRIPT_BYTES = MIB  # Of a script, or of all the code cells of a notebook.
NOTEBOOK_BYTES = 64 * MIB  # With its outputs.
FOUND_SCRIPT_BYTES = 256 << 10  # A larger script nearby is passed over.
FOUND_NOTEBOOK_BYTES = 32 * MIB  # Likewise a notebook.
SEARCHED_SCRIPT_BYTES = 128 * MIB  # Of all the files nearby that are looked into.
PARSED_SCRIPTS = 24  # Of those that seem to train a LoRA.
SCRIPT_STEPS = 500_000  # Of work in following a script that is given, or all those nearby.
SCRIPT_PROJECT_FILES = 16  # Modules and settings files that are read for one script.
SCRIPT_PROJECT_FILE_BYTES = 64 << 10

# Finding its rows nearby, by the trainer's log
NEARBY_ROW_FILES = 64
COUNTED_BYTES = 16 * MIB  # Of all the files whose rows are counted.
LINES_SPEEDUP = 32  # JSONL is so much quicker to count that this many of its bytes count as one.
BATCHES_PER_STEP = (*range(1, 17), 20, 24, 32, 48, 64, 128, 256)  # Gradient accumulation times devices.
TOKENISED_FILES = 8  # Files with the right number of rows whose tokens are counted.
TOKENISED_ROWS = 2000  # Rows that are tokenised of each such file.
TOKENISED_TOKENS = 200_000  # Tokens after which the count of a file stops.

# Reproducing its logged validation loss
VALIDATION_FILES = 3
VERIFIED_PROMPTS = 6
VERIFIED_ROWS = 20_000
VERIFIED_TOKENS = 50_000  # In the validation rows, for a command that was not asked to verify.
PROBED_TOKENS = 1_000_000  # The same for --probe, and on a card.

# The HTTP API
BODY_BYTES = 4 * MIB
BODY_DEPTH = 128  # Lists and objects inside each other.
HEADER_BYTES = 32 << 10
CHOICES = 64  # The most of a request's `n`.
COMPLETIONS = 256  # Prompts times n, in one request.
QUEUE = 256  # The default of --max-queue.
MODEL_NAME_CHARS = 256
SHUTDOWN_SECONDS = 30  # For running requests to finish.
CONNECTIONS = 1024  # Or twice --max-queue; fewer if the limit on open files needs it.
UPLOAD_SECONDS = 60  # For a request's body.
IDLE_SECONDS = 75  # Longer than clients keep an idle connection, so they never reuse a closed one.
MARKDOWN_CHARS = 200_000  # That the page has parsed at once.
REMARKS = 100  # The latest notes and warnings about the load, which the page shows.

# Batch files
ROW_CHARS = 8 * MIB  # One line of JSONL or plain text, or one row of a table.
ROW_DEPTH = 64  # Lists and objects inside each other.
JSON_DOCUMENT_BYTES = 512 * MIB  # A JSON array is read whole; JSONL has no limit.
WORKBOOK_BYTES = 512 * MIB  # Unpacked. Its texts are held whole.
PYTHON_CELL_CHARS = MIB  # Of a cell in Python's syntax, whose parser takes hundreds of bytes for each value.
TITLE_ROWS = 20  # Above a table's header.
ROWS_AHEAD = 256  # For each slot of the batch: finished rows that may wait for a slower one before them.
PROBE_FIRST_ROWS = 16  # Rows that are scored under every likely prompt.
PROBE_ROWS = 512  # The most rows that are scored while no candidate stands out.
PROBE_SYSTEMS = 8  # System prompts that it tries.

# compare
COMPARED_AT_ONCE = 4  # Adapters that are loaded together.
STRENGTHS_AT_ONCE = 8  # Of one adapter, with --strengths.
GENERAL_ROWS = 200  # Of --general, on which drift is measured.
LEAK_ROWS = 200_000  # Of each training file, searched for the rows that are compared on.
JSON_FIELDS = 200  # The commonest, which get an accuracy of their own.
ANSWER_CACHE_BYTES = 500_000_000  # Of kept answers on disk, unless LLMCTL_ANSWER_CACHE_MB says otherwise.
DIAGNOSED_ROWS = 16  # Of the changed answers of a deployed copy, and of its others, on which faults are tried.
REPORT_ROWS = 500  # Shown in the HTML report.

# export
EXPORT_CONTEXT = 8192  # What the other programs set memory aside for, without --max-seq.
CHECK_ROWS = 12
CHECK_ANSWER_TOKENS = 32
CHECK_TOKENS = 2048  # Of all the prompts and answers.
PROGRAM_SECONDS = 300  # For llama.cpp or Ollama to start, or to answer.

# The transformers runner
UNKNOWN_CONTEXT = 4096  # For a model that states none.
CPU_BATCH = 16  # The defaults of --max-batch.
HF_GPU_BATCH = 64
HF_CPU_STEP_TOKENS = 256
HF_GPU_STEP_TOKENS = 1024
# The KV cache's share of the free memory. The rest is for activations and logits, and on a CPU for other programs.
HF_CPU_KV_SHARE = 0.5
HF_GPU_KV_SHARE = 0.8

# A file that a chat loads, or adds a row to
CHAT_FILE_BYTES = 256 * MIB

# Structured output
SCHEMA_CHARS = 256 * 1024
JSON_INDENT = 24  # Spaces after a line break.
ANSWER_CHOICES = 256  # Of --choices.
ANSWER_CHOICE_CHARS = 1024
SCORED_CHOICES = 4096  # A request's choices times its prompts.
FORCED_CALLS = 8  # Tool calls in one answer, when tool_choice demands a call.

# Folders that one press of Tab searches for adapters
COMPLETION_FOLDERS = 3000

THREADS = 1024
STRENGTH = 4  # The most of --strength. A larger value is more likely a percentage.

WEIGHT_CACHE_BYTES = 20_000_000_000  # Of packed weights on disk, unless LLMCTL_CACHE_GB says otherwise.

# The fast CPU runner's KV cache, unless half the free memory is less, or one whole context needs more
CPU_KV_BYTES = 2048 * MIB
SNAPSHOTS = 4  # In one sequence, of a model with recurrent layers or windows.

# Drafts
DRAFT_LENGTH = 15
DRAFT_TOKENS = 131_072  # Kept of an adapter's answers, and as many of its training rows'; four bytes each.
DRAFT_ROWS = 2000
DRAFT_MODEL_SPARE_BYTES = 1 << 30  # The draft model is built only if this much memory would still be free.

# NVIDIA cards
GPU_DRIVER_BYTES = 400 * MIB  # What starting CUDA is taken to need of each card.
SELF_CHECK_START_SECONDS = 240  # To import the libraries, make the layers and compute their reference.
SELF_CHECK_SECONDS = 90  # For each backend.

# After running out of memory
LEAST_STEP_TOKENS = 32
REQUESTS_BEFORE_FULL_BATCH = 64  # Once so many have finished, the whole batch is tried again.

# The fast GPU runner
GPU_CONTEXT = 32768  # The most that memory is set aside for, without --max-seq.
GPU_BATCH = 32  # The default of --max-batch, memory allowing.
GPU_SLOT_TOKENS = 512  # Of KV cache for each place in the batch, unless one whole context needs more.
GPU_STEP_TOKENS = 512
GPU_SPARE_BYTES = 256 * MIB  # For kernels, cuBLAS and the graphs themselves.
GPU_SHORT_CONTEXT = 2048  # The least context with which a model counts as fitting, without --max-seq.
GPU_IMAGE_BYTES = 256 * MIB  # For a vision tower's activations.
GPU_TRANSFORMERS_STEP_BYTES = 512 * MIB  # For a step of the transformers runner, on each card.
GPU_LOGIT_ROWS = 32  # The rows of logits that are held at once.
GPU_SORTED_ROWS = 16  # The rows that are sorted at once. A sort takes several times the logits' memory.
GPU_DORA_ROWS = 1024  # The rows of a matrix that DoRA's norms are computed for at once, in fp32.
GPU_RANK_MULTIPLE = 8  # A fused LoRA's rank is padded to a multiple of this, for the tensor cores.
GPU_UNFUSED_WEIGHTS = 1 << 24  # A quantised module of this many weights is worth a launch of its own.
GPU_GRAPHS = 96
GPU_PLAIN_STEPS = 200  # With no room for another graph, so many steps run without one before all are recorded afresh.

# Other machines
CONNECT_SECONDS = 15
URL_BATCH = 16  # The default of --max-batch, for a server that does not give its own.
URL_RETRIES = 6
URL_WATCHED_RETRIES = 3  # For an answer that someone is waiting to read.
URL_RETRY_SECONDS = 0.5  # Doubled for each retry.
URL_RETRY_AFTER_SECONDS = 60  # The longest Retry-After that is honoured.
URL_LOAD_SECONDS = 600  # For a server that says that it is loading.
URL_SILENCE_SECONDS = 60  # llmctl's server sends a keep-alive every 15.
URL_OTHER_SILENCE_SECONDS = 300  # Other servers may be silent while a request is queued.
SSH_START_SECONDS = 120  # With time to type a password.
SSH_SILENCE_SECONDS = 60
SSH_ERROR_LINES = 4
RAY_CONNECT_SECONDS = 90
RAY_PLACE_SECONDS = 120  # For every replica to get its resources.
RAY_RESTART_SECONDS = 300  # For a request to find a live replica.
RAY_RETRIES = 4
RAY_RETRY_SECONDS = 1
RAY_REPLICA_REQUESTS = 4096
RAY_STORE_BYTES = 256 * MIB  # A local cluster's object store. What is larger spills to the disk.
