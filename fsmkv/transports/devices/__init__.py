"""Jobs that touch a GPU. One kernel moves whatever it can reach, and the rest passes through pinned memory.

copy:     cache ──kernel──> cache,  or  cache ──> slot ──> cache
send:     cache ──kernel──> slot ──> socket
receive:  socket ──> berth ──kernel──> cache
"""
