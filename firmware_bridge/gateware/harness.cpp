// Clocks the design's core, and carries bytes between its UART pins and stdin and stdout.
// It knows nothing of frames. Usage: board BIT_CYCLES [--count-cycles]

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fcntl.h>
#include <poll.h>
#include <string>
#include <unistd.h>

#include "core.cpp"

namespace {

using Clock = std::chrono::steady_clock;

constexpr int idle_poll_ms = 20;
constexpr int cycles_between_polls = 2048;
constexpr int settling_cycles = 4;  // for the last bit on `rx` to show in `busy`
constexpr size_t most_unsent_bytes = 1 << 20;

// The host's side of the serial line.
struct Line {
    unsigned bit_cycles;
    std::string to_core, from_core;
    size_t next_byte = 0;
    unsigned sending = 0, send_wait = 0;  // bits still to go, under a marker bit
    unsigned heard = 0, bits_to_hear = 0, hear_wait = 0;

    bool is_sending() const { return sending > 1 || send_wait || next_byte < to_core.size(); }

    bool drive() {
        if (send_wait == 0) {
            sending >>= 1;
            if (sending <= 1) {
                if (next_byte == to_core.size()) return true;
                sending = 0x600 | static_cast<unsigned char>(to_core[next_byte++]) << 1;
            }
            send_wait = bit_cycles;
        }
        send_wait--;
        return sending & 1;
    }

    void listen(bool level) {
        if (bits_to_hear == 0) {
            if (!level) bits_to_hear = 9, hear_wait = bit_cycles + bit_cycles / 2;
        } else if (--hear_wait == 0) {
            hear_wait = bit_cycles;
            if (--bits_to_hear) {
                heard = heard >> 1 | level << 7;
            } else if (level && from_core.size() < most_unsent_bytes) {
                from_core += static_cast<char>(heard);
            }
        }
    }
};

// Returns false once the input has ended. It never blocks for longer than it is told, or a host
// that stopped reading would stop the watchdog.
bool exchange(Line &line, bool input_is_open, int timeout_ms) {
    line.to_core.erase(0, line.next_byte);
    line.next_byte = 0;
    char bytes[4096];
    bool wants_input = input_is_open && line.to_core.size() < sizeof bytes;
    pollfd ends[] = {{wants_input ? STDIN_FILENO : -1, POLLIN, 0},
                     {line.from_core.empty() ? -1 : STDOUT_FILENO, POLLOUT, 0}};
    poll(ends, 2, timeout_ms);
    if (ends[1].revents) {
        ssize_t count = write(STDOUT_FILENO, line.from_core.data(), line.from_core.size());
        if (count < 0 && errno != EAGAIN && errno != EINTR) std::exit(0);
        if (count > 0) line.from_core.erase(0, count);
    }
    if (ends[0].revents) {
        ssize_t count = read(STDIN_FILENO, bytes, sizeof bytes);
        if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
        line.to_core.append(bytes, count);
    }
    return input_is_open;
}

}  // namespace

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    static cxxrtl_design::p_core core;
    Line line{static_cast<unsigned>(std::atoi(argv[1]))};
    core.p_bit__cycles.set(line.bit_cycles);
    core.p_clk.set(true);
    fcntl(STDOUT_FILENO, F_SETFL, fcntl(STDOUT_FILENO, F_GETFL) | O_NONBLOCK);

    Clock::time_point counted_until = Clock::now();
    unsigned long long cycles = 0;
    int quiet_cycles = 0;
    bool input_is_open = true, outputs_on = false;
    auto tick = [&](bool millisecond) {
        core.p_rx.set(line.drive());
        core.p_millisecond.set(millisecond);
        core.prev_p_clk.set(false);  // nothing happens on a falling edge, so skip it
        core.step();
        cycles++;
        line.listen(core.p_tx.get<bool>());
        quiet_cycles = core.p_busy.get<bool>() || line.is_sending() ? 0 : quiet_cycles + 1;
        if (core.p_outputs__on.get<bool>() != outputs_on) {
            outputs_on = !outputs_on;
            std::fputs(outputs_on ? "outputs on\n" : "outputs off\n", stderr);
        }
    };

    for (bool is_idle = false; input_is_open || !is_idle || !line.from_core.empty();) {
        for (; Clock::now() - counted_until >= std::chrono::milliseconds(1); tick(true)) {
            counted_until += std::chrono::milliseconds(1);
        }
        quiet_cycles = 0;
        for (int n = 0; n < cycles_between_polls && quiet_cycles < settling_cycles; n++) {
            tick(false);
        }
        is_idle = quiet_cycles >= settling_cycles;
        input_is_open = exchange(line, input_is_open, is_idle ? idle_poll_ms : 0);
        is_idle = is_idle && !line.is_sending();
    }
    if (argc > 2) std::fprintf(stderr, "%llu cycles\n", cycles);
}
