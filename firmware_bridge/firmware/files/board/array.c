/* The fixed8 array, in RAM. Replace this file with one that drives your own: src/bridge.h says
 * what each function must do. */
#include "src/bridge.h"

#define FULL_SCALE 127

static int8_t weights[TILES][TILE_INPUTS][TILE_OUTPUTS];

fault_text array_set_outputs(bool on)
{
    (void)on; /* RAM has no drivers to switch */
    return NO_FAULT;
}

fault_text array_write(uint16_t tile, uint16_t row, uint16_t column, int32_t code)
{
    weights[tile][row][column] = (int8_t)code;
    return NO_FAULT;
}

fault_text array_multiply(uint16_t tile, const int32_t *inputs, uint16_t rows, int64_t *outputs,
                          uint16_t columns, uint16_t *clipped)
{
    for (uint16_t column = 0; column < columns; column++) {
        int32_t sum = 0;
        for (uint16_t row = 0; row < rows; row++)
            sum += (int8_t)inputs[row] * weights[tile][row][column];
        outputs[column] = sum;
    }
    *clipped = 0;
    return NO_FAULT;
}

fault_text array_read(uint16_t tile, uint16_t row, uint16_t column, int64_t *code)
{
    *code = weights[tile][row][column];
    return NO_FAULT;
}

fault_text array_pulse(uint16_t tile, uint16_t row, uint16_t column, int16_t count)
{
    int32_t code = (int32_t)weights[tile][row][column] + count;
    if (code > FULL_SCALE)
        code = FULL_SCALE;
    if (code < -FULL_SCALE)
        code = -FULL_SCALE;
    return array_write(tile, row, column, code);
}
