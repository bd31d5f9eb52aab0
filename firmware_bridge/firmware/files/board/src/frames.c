/* Bytes to frames and back: COBS, the length and the CRC-32. */
#include "core.h"

#define LONGEST_RUN 254u

static struct {
    size_t size;
    uint8_t left_in_block;
    bool owes_zero; /* the block stands for a zero too, unless it turns out to be the last */
    bool overflowed;
} parser;

static uint8_t received[MAX_FRAME_BYTES];

/* Bit by bit, since a table would take an AVR's RAM. */
static uint32_t crc32(const uint8_t *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    while (size--) {
        crc ^= *bytes++;
        for (uint8_t bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? UINT32_C(0xEDB88320) : 0);
    }
    return ~crc;
}

static void keep(uint8_t byte)
{
    if (parser.size < MAX_FRAME_BYTES)
        received[parser.size++] = byte;
    else
        parser.overflowed = true;
}

static bool is_sound(void)
{
    if (parser.overflowed || parser.left_in_block || parser.size < HEADER_BYTES + CHECK_BYTES)
        return false;
    size_t checked = parser.size - CHECK_BYTES;
    return GET(received, HEADER_LENGTH) == checked - HEADER_BYTES &&
           GET32(received + checked, CHECK_CRC) == crc32(received, checked);
}

const uint8_t *frame_take(uint8_t byte)
{
    if (byte == 0) {
        bool sound = is_sound();
        parser.size = parser.left_in_block = 0;
        parser.owes_zero = parser.overflowed = false;
        return sound ? received : NULL;
    }
    if (parser.left_in_block) {
        keep(byte);
        parser.left_in_block--;
    } else {
        if (parser.owes_zero)
            keep(0);
        parser.left_in_block = (uint8_t)(byte - 1);
        parser.owes_zero = parser.left_in_block < LONGEST_RUN;
    }
    return NULL;
}

void frame_send(uint8_t *frame, void (*send)(uint8_t byte))
{
    size_t checked = HEADER_BYTES + (size_t)GET(frame, HEADER_LENGTH);
    PUT(frame + checked, CHECK_CRC, crc32(frame, checked));
    const uint8_t *next = frame, *end = frame + checked + CHECK_BYTES;
    send(0);
    for (;;) {
        uint8_t run = 0;
        while (run < LONGEST_RUN && next + run < end && next[run])
            run++;
        send((uint8_t)(run + 1));
        for (uint8_t sent = 0; sent < run; sent++)
            send(*next++);
        if (next == end)
            break;
        if (run < LONGEST_RUN)
            next++; /* the zero that the block stands for */
    }
    send(0);
}
