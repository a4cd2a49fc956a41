"""Every Python process of the servers runs this first."""

import absent

absent.pretend_installed(absent.FOR_SERVERS)
