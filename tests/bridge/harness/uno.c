/* Runs an ELF file on a simulated Arduino Uno, no faster than a real one. Its serial port is
 * standard input and output. Standard error tells of its LED, and of the least RAM left free. */
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include <simavr/avr_ioport.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_elf.h>

#define CYCLES_PER_MS 16000
#define RAM_START 0x100

static int link_out;
static bool uart_is_full;
static unsigned data_end, lowest_stack = 0xFFFF;

static void on_byte(avr_irq_t *irq, uint32_t value, void *unused)
{
    uint8_t byte = value;
    if (write(link_out, &byte, 1) != 1)
        _exit(1);
}

static void on_flow(avr_irq_t *irq, uint32_t value, void *is_full)
{
    if (value)
        uart_is_full = is_full;
}

static void on_led(avr_irq_t *irq, uint32_t value, void *unused)
{
    static bool was_lit;
    if (was_lit == (value & 1))
        return;
    was_lit = !was_lit;
    fprintf(stderr, "outputs %s\n", was_lit ? "on" : "off");
    fprintf(stderr, "%d bytes free\n", (int)lowest_stack + 1 - (int)data_end);
}

static long long wall_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

static bool run_for_a_millisecond(avr_t *avr)
{
    for (avr_cycle_count_t end = avr->cycle + CYCLES_PER_MS; avr->cycle < end;) {
        if (avr_run(avr) >= cpu_Done)
            return false;
        /* The stack pointer is set a byte at a time, with interrupts off. */
        unsigned stack = avr->data[R_SPH] << 8 | avr->data[R_SPL];
        if (avr->sreg[S_I] && !avr->interrupt_state && stack < lowest_stack)
            lowest_stack = stack;
    }
    return true;
}

int main(int count, char **arguments)
{
    link_out = dup(STDOUT_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO); /* simavr logs there */
    static elf_firmware_t firmware;
    avr_t *avr = avr_make_mcu_by_name("atmega328p");
    if (count != 2 || elf_read_firmware(arguments[1], &firmware) || avr_init(avr))
        return 1;
    firmware.frequency = 1000 * CYCLES_PER_MS;
    avr_load_firmware(avr, &firmware);
    data_end = RAM_START + firmware.datasize + firmware.bsssize;

    uint32_t no_flags = 0;
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &no_flags);
    avr_irq_t *uart = avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), 0);
    avr_irq_register_notify(uart + UART_IRQ_OUTPUT, on_byte, NULL);
    avr_irq_register_notify(uart + UART_IRQ_OUT_XON, on_flow, NULL);
    avr_irq_register_notify(uart + UART_IRQ_OUT_XOFF, on_flow, &uart_is_full);
    avr_irq_register_notify(avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ('B'), 5), on_led, NULL);

    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    for (long long due_ms = wall_ms(); run_for_a_millisecond(avr); due_ms++) {
        for (uint8_t byte; !uart_is_full && poll(&input, 1, 0) > 0;) {
            if (read(STDIN_FILENO, &byte, 1) != 1)
                return 0;
            avr_raise_irq(uart + UART_IRQ_INPUT, byte);
        }
        if (due_ms > wall_ms())
            usleep(1000);
        else
            due_ms = wall_ms();
    }
    return 1;
}
