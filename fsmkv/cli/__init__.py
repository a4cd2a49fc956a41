"""The `fsmkv` command. Nothing else imports this package."""
