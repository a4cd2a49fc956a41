#!/busybox sh
# A guest's first process. The kernel's command line gives it $NUMBER, and the share `plan` all else.
set -e
/busybox mkdir -p /bin /sbin /image /changes /new /plan
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

share() { mkdir -p "$2" && mount -t 9p -o ro,cache=loose,msize=512000 "$1" "$2"; }
share root /image
share plan /plan
mount -t tmpfs none /changes
mkdir /changes/files /changes/work
mount -t overlay -o lowerdir=/image,upperdir=/changes/files,workdir=/changes/work none /new
mount -t proc none /new/proc
mount -t sysfs none /new/sys
mount -t devtmpfs none /new/dev
mkdir /new/dev/shm
mount -t tmpfs none /new/dev/shm
while read -r tag folder; do share "$tag" "/new$folder"; done < /plan/shares
cp /plan/start /new/start

inside() { chroot /new /bin/dash -c "$*"; }  # Busybox would run its own programs of these names.
printf '#!/busybox sh\nexec /bin/chroot /new /sbin/modprobe "$@"\n' > /sbin/modprobe  # for the kernel to call
chmod +x /sbin/modprobe
export PATH=/usr/sbin:/usr/bin:/bin HOME=/tmp
hostname "guest$NUMBER"
inside modprobe --all virtio_net virtio_console rdma_rxe rdma_ucm
inside ip link set lo up
inside ip link set eth0 mtu 9000 up
inside ip address add "192.0.2.$NUMBER/24" dev eth0
inside rdma link add rxe0 type rxe netdev eth0
ulimit -l unlimited
exec chroot /new /bin/dash /start
