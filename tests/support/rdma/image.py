"""The guests' root, their kernel and QEMU itself, unpacked from Debian's packages."""

import os
import re
import shutil
from pathlib import Path

from support.debian import output, unpacked

KERNEL = os.environ.get("FSMKV_TEST_KERNEL") or "linux-image-amd64"
PACKAGES = (
    *("qemu-system-x86", "busybox-static", "base-files", "dash", "kmod", "iproute2"),
    *("python3", "libstdc++6", "libnuma1", "ibverbs-providers", "librdmacm1"),
)
_MODULES_TO_FIND_THE_ROOT = "virtio_pci", "9pnet_virtio", "9p", "overlay"


class Image:
    def __init__(self, folder):
        self.root = unpacked(folder, PACKAGES, kernel=KERNEL)
        self._modules = self.root.with_name("modules")
        self._libraries = self.root / "usr/lib/x86_64-linux-gnu"
        self.environment = os.environ | {"QEMU_MODULE_DIR": str(self._libraries / "qemu")}
        if not (built := self.root.with_name("built")).exists():
            self._do_what_the_packages_scripts_would()
            built.touch()
        (self.kernel,) = self.root.glob("boot/vmlinuz-*")

    def command(self, program, *arguments, named=None):
        """One of the root's programs, run on this machine with the root's libraries."""
        loader = self._libraries / "ld-linux-x86-64.so.2", "--library-path", self._libraries
        words = *loader, "--argv0", named or program, self.root / "usr/bin" / program, *arguments
        return list(map(str, words))

    def write_initramfs(self, path):
        (tree := path.with_suffix(".tree")).mkdir()
        shutil.copytree(self._modules, tree / "modules")
        shutil.copy(self.root / "bin/busybox", tree)
        shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")
        (tree / "init").chmod(0o755)
        names = "\n".join(str(each.relative_to(tree)) for each in sorted(tree.rglob("*")))
        path.write_bytes(output(tree / "busybox", "cpio", "-o", "-H", "newc", cwd=tree, input=names.encode()))

    def _do_what_the_packages_scripts_would(self):
        (self.root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
        (self.root / "etc/hosts").write_text("127.0.0.1 localhost\n192.0.2.1 guest1\n192.0.2.2 guest2\n")
        (version,) = os.listdir(self.root / "lib/modules")
        output(*self.command("kmod", "--basedir", self.root, version, named="depmod"))
        where = "--dirname", self.root, "--set-version", version
        asked = self.command(
            "kmod", *where, "--all", "--show-depends", *_MODULES_TO_FIND_THE_ROOT, named="modprobe"
        )
        self._modules.mkdir(exist_ok=True)
        for place, module in enumerate(
            dict.fromkeys(re.findall(r"^insmod (\S+)", output(*asked).decode(), re.M))
        ):
            shutil.copy(module, self._modules / f"{place:02}-{Path(module).name}")
