"""The guests' root, their kernel and QEMU itself, unpacked from Debian's packages. Nothing is installed."""

import getpass
import os
import re
import shutil
import subprocess
import zlib
from pathlib import Path

KERNEL = os.environ.get("FSMKV_TEST_KERNEL") or "linux-image-amd64"
PACKAGES = (
    *("qemu-system-x86", "busybox-static", "base-files", "dash", "kmod", "iproute2"),
    *("python3", "libstdc++6", "libnuma1", "ibverbs-providers", "librdmacm1"),
)
_MODULES_TO_FIND_THE_ROOT = "virtio_pci", "9pnet_virtio", "9p", "overlay"


class Image:
    def __init__(self, folder):
        self._folder = folder / f"{zlib.crc32(repr((KERNEL, PACKAGES)).encode()):08x}"
        self.root, self._modules = self._folder / "root", self._folder / "modules"
        self._libraries = self.root / "usr/lib/x86_64-linux-gnu"
        self.environment = os.environ | {"QEMU_MODULE_DIR": str(self._libraries / "qemu")}
        if not (built := self._folder / "built").exists():
            shutil.rmtree(self._folder, ignore_errors=True)
            self._unpack(self._download())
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
        path.write_bytes(
            _output(tree / "busybox", "cpio", "-o", "-H", "newc", cwd=tree, input=names.encode())
        )

    def _download(self):
        """With lists of its own and an empty status, apt needs no root, and names every dependency."""
        lists, archives = self._folder / "lists", self._folder / "archives"
        for folder in lists / "partial", archives:
            folder.mkdir(parents=True)
        settings = {"Dir::State::lists": lists, "Dir::State::status": os.devnull, "Dir::Cache": self._folder}
        settings |= {"APT::Sandbox::User": getpass.getuser(), "APT::Install-Recommends": "false"}
        options = [f"-o{name}={value}" for name, value in settings.items()]
        _output("apt-get", *options, "update")
        plan = _output("apt-get", *options, "--simulate", "install", *PACKAGES).decode()
        kernels = re.findall(
            r"Depends: (linux-image\S+)", _output("apt-cache", *options, "depends", KERNEL).decode()
        )
        wanted = *re.findall(r"^Inst (\S+)", plan, re.M), *(kernels or [KERNEL])
        _output("apt-get", *options, "download", *wanted, cwd=archives)
        return sorted(archives.glob("*.deb"))

    def _unpack(self, archives):
        for name in "bin", "sbin", "lib", "lib64":
            (self.root / "usr" / name).mkdir(parents=True)
            (self.root / name).symlink_to(f"usr/{name}")
        for archive in archives:
            files = _output("dpkg-deb", "--fsys-tarfile", archive)
            _output("tar", "--extract", "--keep-directory-symlink", "--directory", self.root, input=files)
            archive.unlink()

    def _do_what_the_packages_scripts_would(self):
        (self.root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
        (self.root / "etc/hosts").write_text("127.0.0.1 localhost\n192.0.2.1 guest1\n192.0.2.2 guest2\n")
        (version,) = os.listdir(self.root / "lib/modules")
        _output(*self.command("kmod", "--basedir", self.root, version, named="depmod"))
        where = "--dirname", self.root, "--set-version", version
        asked = self.command(
            "kmod", *where, "--all", "--show-depends", *_MODULES_TO_FIND_THE_ROOT, named="modprobe"
        )
        self._modules.mkdir()
        for place, module in enumerate(
            dict.fromkeys(re.findall(r"^insmod (\S+)", _output(*asked).decode(), re.M))
        ):
            shutil.copy(module, self._modules / f"{place:02}-{Path(module).name}")


def _output(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, timeout=900, **options)
    assert done.returncode == 0, f"{words[0]} failed: {done.stderr.decode()}"
    return done.stdout
