/* The port for a POSIX computer. The link is standard input and output, and ends with them. */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "src/bridge.h"

#define WAIT_MS 20

typedef struct {
    uint8_t bytes[8192];
    size_t start, end;
} queue;

static queue input, output;
static volatile sig_atomic_t told_to_stop;

static void report_outputs(void)
{
    static bool were_on;
    if (bridge_outputs_are_on() != were_on) {
        were_on = !were_on;
        fputs(were_on ? "outputs on\n" : "outputs off\n", stderr);
    }
}

static void stop(void)
{
    bridge_reset();
    report_outputs();
    exit(bridge_outputs_are_on() ? EXIT_FAILURE : EXIT_SUCCESS);
}

static void ask_to_stop(int number)
{
    told_to_stop = number;
}

static bool is_ready(int descriptor, short event)
{
    if (told_to_stop)
        stop();
    report_outputs();
    struct pollfd watched = {descriptor, event, 0};
    return poll(&watched, 1, WAIT_MS) > 0;
}

/* The bytes that a read or write moved, unless it shows that the link has ended. */
static size_t moved(ssize_t result)
{
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR))
        stop();
    return result < 0 ? 0 : (size_t)result;
}

/* Returns whether everything has gone. */
static bool flush(void)
{
    size_t unsent = output.end - output.start;
    if (unsent && is_ready(STDOUT_FILENO, POLLOUT))
        output.start += moved(write(STDOUT_FILENO, output.bytes + output.start, unsent));
    if (output.start == output.end)
        output.start = output.end = 0;
    return output.end == 0;
}

bool port_send(uint8_t byte)
{
    if (output.end == sizeof output.bytes && !flush())
        return false;
    output.bytes[output.end++] = byte;
    return true;
}

bool port_receive(uint8_t *byte)
{
    if (!flush())
        return false;
    if (input.start == input.end && is_ready(STDIN_FILENO, POLLIN)) {
        input.end = moved(read(STDIN_FILENO, input.bytes, sizeof input.bytes));
        input.start = 0;
    }
    if (input.start == input.end)
        return false;
    *byte = input.bytes[input.start++];
    return true;
}

uint32_t port_milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint32_t)now.tv_sec * 1000u + (uint32_t)(now.tv_nsec / 1000000);
}

int main(void)
{
    /* A write that blocked would hold up the watchdog. */
    fcntl(STDOUT_FILENO, F_SETFL, fcntl(STDOUT_FILENO, F_GETFL) | O_NONBLOCK);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGINT, ask_to_stop);
    signal(SIGTERM, ask_to_stop);
    bridge_reset();
    for (;;)
        bridge_poll();
}
