"""Where the package's warnings go."""

import logging

log = logging.getLogger("shardline")
