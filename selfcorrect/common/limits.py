"""The most that a user's task and options may ask for. They keep the driver under 2 GB of memory."""

MAX_ITEMS = 100_000
MAX_GROUPS = 200
MAX_METRICS = 100
MAX_INSTRUCTIONS = 100
MAX_WORDINGS = 200
MAX_CHARACTERS = 100_000_000
MAX_REQUESTS = 500_000  # The most requests for one model, on a task that is written in Python.
MAX_COT_TOKENS = 1_000_000
MAX_HEALING_TOKENS = 20_000_000  # A worker holds the parent's predictions for them, which take 10 GB.
MAX_BUNDLE_BYTES, MAX_BUNDLE_FILES = 20_000_000_000, 100_000  # Once a bundle is unpacked.
MAX_BUNDLE_TABLE_BYTES, MAX_BUNDLE_TABLE_ROWS = 1_000_000_000, 20_000_000
