/* The port for an STM32F405 or F407, and for QEMU's netduinoplus2. It runs at 168 MHz from the
 * internal oscillator, so it needs no crystal. The link is USART1: PB6 sends and PB7 receives. */
#include "src/bridge.h"

#define CPU_HZ 168000000u
#define USART_HZ (CPU_HZ / 2)
#define TICK_MS 10u

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define BIT(number) (UINT32_C(1) << (number))

#define FLASH_ACR REGISTER(0x40023C00)
#define RCC_CR REGISTER(0x40023800)
#define RCC_PLLCFGR REGISTER(0x40023804)
#define RCC_CFGR REGISTER(0x40023808)
#define RCC_AHB1ENR REGISTER(0x40023830)
#define RCC_APB2ENR REGISTER(0x40023844)
#define GPIOB_MODER REGISTER(0x40020400)
#define GPIOB_PUPDR REGISTER(0x4002040C)
#define GPIOB_AFRL REGISTER(0x40020420)
#define USART1_SR REGISTER(0x40011000)
#define USART1_DR REGISTER(0x40011004)
#define USART1_BRR REGISTER(0x40011008)
#define USART1_CR1 REGISTER(0x4001100C)
#define SYSTICK_CSR REGISTER(0xE000E010)
#define SYSTICK_RVR REGISTER(0xE000E014)
#define SYSTICK_CVR REGISTER(0xE000E018)
#define NVIC_ISER1 REGISTER(0xE000E104)
#define NVIC_ICER1 REGISTER(0xE000E184)

#define SR_ORE BIT(3)
#define SR_RXNE BIT(5)
#define SR_TXE BIT(7)
#define USART1_IRQ 37

#if BUFFER_BYTES < 1 || BUFFER_BYTES & (BUFFER_BYTES - 1)
#error "config.h: this port needs BUFFER_BYTES to be a power of two"
#endif

/* The counts only ever grow, and each has one writer, so they need no lock. */
static volatile uint8_t ring[BUFFER_BYTES];
static volatile uint32_t bytes_put, bytes_taken, milliseconds;
static volatile bool receiver_is_paused;

static void on_byte(void)
{
    if (bytes_put - bytes_taken == BUFFER_BYTES) {
        /* Leaving the byte unread holds back an emulator, which has no baud rate. */
        NVIC_ICER1 = BIT(USART1_IRQ - 32);
        receiver_is_paused = true;
    } else if (USART1_SR & (SR_RXNE | SR_ORE)) { /* reading both registers clears an overrun */
        ring[bytes_put % BUFFER_BYTES] = (uint8_t)USART1_DR;
        bytes_put++;
    }
}

static void on_tick(void)
{
    milliseconds += TICK_MS;
}

static void on_crash(void)
{
    array_set_outputs(false);
    for (;;)
        __asm__ volatile("wfi");
}

bool port_receive(uint8_t *byte)
{
    if (bytes_put == bytes_taken) {
        /* With interrupts masked, a byte cannot slip in between the test and the sleep. */
        __asm__ volatile("cpsid i" ::: "memory");
        if (bytes_put == bytes_taken)
            __asm__ volatile("wfi");
        __asm__ volatile("cpsie i" ::: "memory");
        return false;
    }
    *byte = ring[bytes_taken % BUFFER_BYTES];
    bytes_taken++;
    if (receiver_is_paused) {
        receiver_is_paused = false;
        NVIC_ISER1 = BIT(USART1_IRQ - 32);
    }
    return true;
}

bool port_send(uint8_t byte)
{
    while (!(USART1_SR & SR_TXE)) /* with no flow control, one byte's time at most */
        continue;
    USART1_DR = byte;
    return true;
}

uint32_t port_milliseconds(void)
{
    return milliseconds;
}

/* Bounded, since QEMU leaves these flags at 0 and runs at CPU_HZ from the start. */
static void wait_for(volatile uint32_t *status, uint32_t mask, uint32_t value)
{
    for (uint32_t tries = 20000; tries && (*status & mask) != value; tries--)
        continue;
}

static void start_clocks(void)
{
    FLASH_ACR = BIT(10) | BIT(9) | 5; /* both caches; five wait states, for 2.7 V and up */
    wait_for(&FLASH_ACR, 7, 5);
    /* 16 MHz / M * N / P, with M = 16, N = 336, P = 2 and Q = 7. The other bits are reserved. */
    RCC_PLLCFGR = (RCC_PLLCFGR & ~UINT32_C(0x0F437FFF)) | 7u << 24 | 336u << 6 | 16u;
    RCC_CFGR = 4u << 13 | 5u << 10; /* APB2 at a half, APB1 at a quarter */
    RCC_CR |= BIT(24);              /* PLL on */
    wait_for(&RCC_CR, BIT(25), BIT(25));
    RCC_CFGR |= 2; /* run from the PLL */
    wait_for(&RCC_CFGR, 3u << 2, 2u << 2);

    SYSTICK_RVR = CPU_HZ / 1000 * TICK_MS - 1;
    SYSTICK_CVR = 0;
    SYSTICK_CSR = BIT(2) | BIT(1) | BIT(0); /* the CPU's clock, interrupt, on */
}

static void start_link(void)
{
    RCC_AHB1ENR |= BIT(1); /* GPIOB */
    RCC_APB2ENR |= BIT(4); /* USART1 */
    (void)RCC_APB2ENR;     /* lets the clocks start before the first access */
    GPIOB_AFRL |= 7u << 28 | 7u << 24;  /* function 7 for PB7 and PB6 */
    GPIOB_PUPDR |= 1u << 14;            /* an unplugged PB7 idles high */
    GPIOB_MODER |= 2u << 14 | 2u << 12; /* hand both pins to their function */
    USART1_BRR = (USART_HZ + BAUD / 2) / BAUD;
    USART1_CR1 = BIT(13) | BIT(5) | BIT(3) | BIT(2); /* on, receive interrupt, send, receive */
    NVIC_ISER1 = BIT(USART1_IRQ - 32);
}

extern uint32_t data_image[], data_start[], data_end[], bss_start[], bss_end[];

void on_reset(void)
{
    /* Volatile, or the compiler may call the memcpy and memset of a library that is not linked. */
    const uint32_t *image = data_image;
    for (volatile uint32_t *word = data_start; word < data_end; word++)
        *word = *image++;
    for (volatile uint32_t *word = bss_start; word < bss_end; word++)
        *word = 0;
    start_clocks();
    bridge_reset();
    start_link();
    for (const char *banner = "analogsim " BOARD_NAME "\r\n"; *banner; banner++)
        port_send((uint8_t)*banner);
    for (;;)
        bridge_poll();
}

/* By exception number, less one: the linker script puts the stack pointer first. Any other fault
 * or interrupt becomes a hard fault. */
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    [1 - 1] = on_reset,
    [2 - 1] = on_crash, /* non-maskable interrupt */
    [3 - 1] = on_crash, /* hard fault */
    [15 - 1] = on_tick,
    [16 + USART1_IRQ - 1] = on_byte,
};
