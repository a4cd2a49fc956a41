"""Real traces of a short, eventful run, for the tests of what a person sees of a replay."""

import fsmkv

LAYOUT = fsmkv.Layout(layers=2, kv_heads=2, head_dim=16, dtype="float16", block_tokens=16)
OVERLAPPING = [f"together-{number}" for number in range(8)]
AWKWARD_KEYS = [
    "</script><script>document.title='run'</script><!--",
    "<img src=x onerror=\"document.title='run'\">",
    "[bold red]markup[/] :smile: $data {0}",
    "\x1b[2J\x1b]0;title\x07 \x9b31m\r\n",
    "line\u2028break \u202eright-to-left",
    "请求 " + "long " * 60 + "key",
    "__proto__",
]
_LAST_KEY = "the processes are killed here"


def record(folder):
    """Write `prefill.jsonl` and `decode.jsonl`, as if both processes were killed with requests open."""
    with (
        fsmkv.Engine(record=folder / "prefill.jsonl") as prefill,
        fsmkv.Engine(record=folder / "decode.jsonl") as decode,
    ):
        source, destination = prefill.allocate(LAYOUT, 16), decode.allocate(LAYOUT, 16)

        def pull(key, block=0, **options):
            return decode.pull(prefill.address, key, destination, [block], **options)

        def transfer(*keys):
            pulls = [pull(key, block) for block, key in enumerate(keys)]
            offers = [prefill.offer(key, source, [block]) for block, key in enumerate(keys)]
            assert all(operation.wait().ok for operation in pulls + offers)

        transfer("fine")
        transfer(*OVERLAPPING)
        transfer(*AWKWARD_KEYS)
        assert pull("retried", timeout=0.05).wait().status is fsmkv.Status.TIMEOUT
        transfer("between")
        transfer("retried")
        declined = prefill.offer("declined", source, [0])
        decode.decline(prefill.address, "declined")
        declined.wait()
        still_open = [
            prefill.offer("hung", source, [14], ready=False),
            pull("hung", 14),
            prefill.offer("lonely", source, [15]),
            *(pull(f"{key}?", 8 + number) for number, key in enumerate(AWKWARD_KEYS[:5])),
        ]
        transfer("last")  # its messages follow the others', so those have arrived
        prefill.refuse(_LAST_KEY)
        decode.refuse(_LAST_KEY)
        del still_open

    for path in folder.glob("*.jsonl"):
        text = path.read_bytes()
        path.write_bytes(text[: text.rindex(b"\n", 0, text.index(_LAST_KEY.encode())) + 1])
    return folder
