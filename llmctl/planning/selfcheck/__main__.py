"""Starts the self-check's child: python -m llmctl.planning.selfcheck FOLDER BACKEND"""

import json

from llmctl.core.errors import LlmctlError
from llmctl.system.broken_imports import naming_broken_package

try:
    with naming_broken_package():
        from llmctl.planning.selfcheck.child import main
except LlmctlError as error:
    print("\n" + json.dumps({"fault": error.message, "fix": error.fix}), flush=True)
else:
    main()
