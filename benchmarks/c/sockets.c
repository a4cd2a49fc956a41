/* Scatter lists over a blocking socket. It shares nothing with the engine's own loop. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <sys/socket.h>

/* Sends or receives every piece, and uses the list up. Returns 0 or an errno. */
int move_pieces(int socket, struct iovec *piece, int count, bool sending) {
    const struct iovec *end = piece + count;
    while (piece < end) {
        struct msghdr batch = {.msg_iov = piece, .msg_iovlen = end - piece > IOV_MAX ? IOV_MAX : end - piece};
        ssize_t moved = sending ? sendmsg(socket, &batch, MSG_NOSIGNAL) : recvmsg(socket, &batch, MSG_WAITALL);
        if (moved < 0) return errno;
        if (moved == 0) return ECONNRESET;
        while (moved > 0) {
            size_t taken = (size_t)moved < piece->iov_len ? (size_t)moved : piece->iov_len;
            piece->iov_base = (char *)piece->iov_base + taken;
            moved -= (ssize_t)taken;
            if ((piece->iov_len -= taken) == 0) piece++;
        }
    }
    return 0;
}
