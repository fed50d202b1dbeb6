"""One merged GGUF file and its Modelfile, for llama.cpp and Ollama."""
