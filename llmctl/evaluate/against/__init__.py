"""`compare --against`: gets a deployed copy's answers, sets them beside the local model's, and explains a difference.

`target` says what a copy must do, and `server` and `saved` are its two kinds. `ties` compares two answers, `faults`
lists what often goes wrong in a deployment, `diagnose` tries those faults locally, and `fixes` words the advice.
`copies` is what a comparison calls.
"""
