"""These limits bound what a request or a line of a batch may ask for, and how slow a client may be.

docs/reference/server.md lists them for users.
"""

MAX_BODY_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 1 << 30
MAX_CHOICES = 128
MAX_SEQUENCES = 2048
MAX_TOP_LOGPROBS = 20
MAX_TOKENIZE_CHARS = 1 << 20
MAX_QUEUE = 4096
MAX_HELD_REPLY_BYTES = 16 << 20  # a larger reply is sent in chunks, without a Content-Length
MAX_METADATA_PAIRS = 1024
MAX_RECALLED_BYTES = 64 << 20  # of the stored items that one request names
MAX_STORED_RESPONSES = 1024
MAX_STORED_BYTES = 256 << 20

HEADERS_S = 10
BODY_PAUSE_S = 20
MIN_BODY_BYTES_PER_S = 8 << 10
READ_PAUSE_S = 30
# This is longer than clients and load balancers keep an idle connection, so that the server never
# closes one just as a request comes in.
KEEP_ALIVE_S = 75
DRAIN_S = 600
