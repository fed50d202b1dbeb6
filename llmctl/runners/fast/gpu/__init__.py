"""The fast runner on an NVIDIA card: torch and bitsandbytes operations, under CUDA graphs. It also runs on a CPU."""

from llmctl.system.quiet import quiet_libraries

quiet_libraries()
