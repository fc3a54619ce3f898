/* A wired link on loopback: link TARGET_PORT ROUND_TRIP_SECONDS BITS_PER_SECOND
 *
 * It prints the port that it listens on, and ends with its standard input. A real link takes no
 * processor from the machines at its ends, and the tests' delay line would take a fifth of a core.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <math.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { CHUNK_BYTES = 64 << 10, MOST_ENDS = 64 };

typedef struct chunk {
    struct chunk *next;
    double due_at;
    int to;
    ssize_t size; /* nothing closes the connection */
    char bytes[CHUNK_BYTES];
} chunk;

/* One direction. All connections share it. */
static struct {
    chunk *first, *last;
    double free_at;
} wires[2];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int without_delay(int socket) {
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return socket;
}

/* Returns the time until the next chunk is due. */
static double deliver(void) {
    double wait_s = 1;
    for (int side = 0; side < 2; side++) {
        chunk *each;
        while ((each = wires[side].first) && each->due_at <= now()) {
            if (each->size <= 0 || write(each->to, each->bytes, each->size) < 0) shutdown(each->to, SHUT_RDWR);
            wires[side].first = each->next;
            free(each);
        }
        if (each) wait_s = fmin(wait_s, fmax(each->due_at - now(), 0));
    }
    return wait_s;
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    double trip_s = atof(arguments[2]) / 2, byte_s = 8 / atof(arguments[3]);
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}, target = own;
    target.sin_port = htons(atoi(arguments[1]));
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&own, sizeof own) || listen(listener, 16)) return 1;
    getsockname(listener, (void *)&own, &(socklen_t){sizeof own});
    printf("%d\n", ntohs(own.sin_port)), fflush(stdout);
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_TIMERSLACK, 1);
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}); /* or it waits behind a kernel */

    /* After the first two, ends come in pairs: a client's, and then the target's. */
    struct pollfd ends[MOST_ENDS] = {{.fd = STDIN_FILENO, .events = POLLIN}, {.fd = listener, .events = POLLIN}};
    int sockets[MOST_ENDS], used = 2;
    while (!ends[0].revents) {
        double wait_s = deliver();
        ppoll(ends, used, &(struct timespec){(time_t)wait_s, (long)(fmod(wait_s, 1) * 1e9)}, NULL);
        for (int i = 2; i < used; i++) {
            if (!ends[i].revents) continue;
            chunk *each = malloc(sizeof *each);
            each->next = NULL, each->to = sockets[i ^ 1], each->size = read(sockets[i], each->bytes, CHUNK_BYTES);
            if (each->size <= 0) ends[i].fd = -1;
            wires[i % 2].free_at = fmax(wires[i % 2].free_at, now()) + each->size * byte_s;
            each->due_at = wires[i % 2].free_at + trip_s;
            if (wires[i % 2].first) wires[i % 2].last->next = each;
            else wires[i % 2].first = each;
            wires[i % 2].last = each;
        }
        if (ends[1].revents) {
            if (used == MOST_ENDS) return 1;
            sockets[used] = without_delay(accept(listener, NULL, NULL));
            sockets[used + 1] = without_delay(socket(AF_INET, SOCK_STREAM, 0));
            if (connect(sockets[used + 1], (void *)&target, sizeof target)) shutdown(sockets[used], SHUT_RDWR);
            for (int last = used + 2; used < last; used++) ends[used] = (struct pollfd){sockets[used], POLLIN, 0};
        }
    }
    return 0;
}
