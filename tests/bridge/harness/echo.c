/* Sends back every frame that the firmware's parser accepts. */
#include <stdio.h>

#include "src/core.h"

static void send(uint8_t byte)
{
    putchar(byte);
}

int main(void)
{
    for (int byte; (byte = getchar()) != EOF;) {
        const uint8_t *frame = frame_take((uint8_t)byte);
        if (frame)
            frame_send((uint8_t *)frame, send);
    }
    return 0;
}
