"""The bounds on the core's tables, messages and waits. Those on a cache's shape are in `layout`."""

MIB = 1 << 20

MAX_OPEN_OPERATIONS = 1 << 16  # counting outcomes that nobody has collected
UNLINKS_PAST_THE_LIMIT = 1024
MAX_LINKS = 512
MAX_LINKS_TO_ONE_PEER = 8  # crossing dials and aliases of one address
MAX_MOVES = 8  # of one transfer, from a link that has failed to another
MAX_BATCH_ADDRESSES = 1 << 16
MAX_CACHES_AN_OPERATION = 256
MAX_RECEIVERS = 1024  # of one offer
MAX_OPEN_CACHES = 4096
MAX_HELD_READIES = 1 << 14  # of one operation, behind GPU events that have not passed

MAX_KEY_BYTES = 4096
MAX_CACHE_NAME_BYTES = 256
MAX_AUX_BYTES = 8 * MIB
MAX_ADDRESS_CHARACTERS = 300
MAX_REASON_CHARACTERS = 8192
MAX_MESSAGE_BYTES = 24 * MIB
MAX_PLANS_A_FETCH = 1024
MAX_JOBS_A_SOURCE = 2  # so that the next layer is asked for while this one moves

MAX_READERS = 1 << 17  # peers' pulls that wait for an offer or read one
MAX_READERS_A_LINK = MAX_READERS // 2
MAX_SENDS_A_READER = 16
MAX_SENDING_BYTES = 256 * MIB  # of block ids, in the sends that the core has begun on one link
MAX_INVITATIONS = 1 << 17
MAX_REMEMBERED_KEYS = 1 << 14
MAX_UNSENT_MESSAGES = 1 << 18  # on a link that is not yet up

MAX_GROUPS = 1024
MAX_GROUP_RANKS = 4096
MAX_GROUP_REQUESTS = 1 << 17  # that other ranks have brought up, and that are undecided or uncollected

LEASES_IN_A_TIMEOUT = 10
BEATS_IN_A_LEASE = 4
PINGS_IN_A_LEASE = 16
SECONDS_BETWEEN_PINGS = 1.0  # at most
PING_ANSWER_SECONDS = 0.25
MIN_LEASE_SECONDS = 0.01
MAX_SECONDS = 1e9
SILENCE_BEYOND_A_LEASE_SECONDS = 5.0
MEMORY_OF_A_FAILURE_SECONDS = 300.0
HANDSHAKE_SECONDS = 10.0
REDIAL_PAUSE_SECONDS = 0.1
TRANSFER_REDIAL_SECONDS = 3.0
NOTICE_ANSWER_SECONDS = 1.0
LAST_WORDS_SECONDS = 0.25  # a peer that closes in good order says so, but maybe after its data path has gone
GRACE_SECONDS = 1.0
