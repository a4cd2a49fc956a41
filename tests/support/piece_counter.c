/* Preloaded into a process, this counts the pieces of memory that it lists for the kernel to read. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

_Atomic long pieces_listed;

ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
    ssize_t sent = syscall(SYS_sendmsg, socket, message, flags);
    /* Only those that it took, as a full socket makes the sender list the rest again. */
    ssize_t left = sent;
    for (size_t piece = 0; left > 0; left -= (ssize_t)message->msg_iov[piece++].iov_len) pieces_listed++;
    return sent;
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long local_count,
                         const struct iovec *remote, unsigned long remote_count, unsigned long flags) {
    pieces_listed += (long)remote_count;
    return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}
