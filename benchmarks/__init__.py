"""`make bench`: the measurements of `fsmkv bench`, beside rival libraries and against the project's goals.

`suite` says who takes part in what. `nixl`, `mooncake`, `packed` and `scattered` drive the rivals, `network`
isolates them and delays a link, and `goals` judges the figures. `figures` is the one run behind the manual's
tables, which adds `first_token` on real servers. None of this is in the wheel.
"""
