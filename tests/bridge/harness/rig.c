/* A port and an array for any config.h, with nothing left to chance.
 *
 * The clock counts bytes received, and soon wraps. The last tile is broken. The array aborts if the
 * core breaks a promise of bridge.h. An argument adds a fault: the outputs fail to go "on", or
 * fail to go "off" once on, or the converters give "wild" codes. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/bridge.h"

#define MS_PER_BYTE 3
#define HALF_RANGE (INT64_C(1) << (OUTPUT_BITS - 1))

static const char *added_fault = "";
static uint32_t now_ms = UINT32_MAX - 5000;
static bool driven;
static int32_t weights[TILES][TILE_INPUTS][TILE_OUTPUTS];

bool port_receive(uint8_t *byte)
{
    int received = getchar();
    if (received == EOF)
        exit(0);
    *byte = (uint8_t)received;
    now_ms += MS_PER_BYTE;
    return true;
}

bool port_send(uint8_t byte)
{
    return putchar(byte) != EOF;
}

uint32_t port_milliseconds(void)
{
    return now_ms;
}

static bool has(const char *fault)
{
    return strcmp(added_fault, fault) == 0;
}

static fault_text touch(uint16_t tile, int row, int column)
{
    assert(driven && tile < TILES);
    assert(0 <= row && row < TILE_INPUTS && 0 <= column && column < TILE_OUTPUTS);
    return tile == TILES - 1 ? "the last tile is broken" : NO_FAULT;
}

fault_text array_set_outputs(bool on)
{
    if (on != driven && has(on ? "on" : "off"))
        return "the relay is stuck";
    if (on != driven)
        fputs(on ? "outputs on\n" : "outputs off\n", stderr);
    driven = on;
    return NO_FAULT;
}

fault_text array_write(uint16_t tile, uint16_t row, uint16_t column, int32_t code)
{
    fault_text fault = touch(tile, row, column);
    weights[tile][row][column] = code;
    return fault;
}

fault_text array_multiply(uint16_t tile, const int32_t *inputs, uint16_t rows, int64_t *outputs,
                          uint16_t columns, uint16_t *clipped)
{
    fault_text fault = touch(tile, rows - 1, columns - 1);
    int64_t low = OUTPUT_CODING == CODING_UNSIGNED ? 0 : -HALF_RANGE;
    int64_t high = low + 2 * HALF_RANGE - 1;
    for (uint16_t column = 0; column < columns; column++) {
        int64_t sum = 0;
        for (uint16_t row = 0; row < rows; row++)
            sum += (int64_t)inputs[row] * weights[tile][row][column];
        outputs[column] = has("wild") ? high + 1 : sum < low ? low : sum > high ? high : sum;
        if (outputs[column] != sum)
            ++*clipped;
    }
    return fault;
}

#if FEATURES & FEATURE_READ
fault_text array_read(uint16_t tile, uint16_t row, uint16_t column, int64_t *code)
{
    fault_text fault = touch(tile, row, column);
    *code = has("wild") ? INT64_MIN : weights[tile][row][column];
    return fault;
}
#endif

#if FEATURES & FEATURE_PULSE
/* It wraps, where stopping at full scale would hide most mistakes in a count. */
fault_text array_pulse(uint16_t tile, uint16_t row, uint16_t column, int16_t count)
{
    fault_text fault = touch(tile, row, column);
    assert(count != 0);
    weights[tile][row][column] = (weights[tile][row][column] + count) & 127;
    return fault;
}
#endif

int main(int count, char **arguments)
{
    if (count > 1)
        added_fault = arguments[1];
    bridge_reset();
    for (;;)
        bridge_poll();
}
