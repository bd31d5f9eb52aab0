// The Arduino port. Describe your array in config.h, and drive it in array.c.
#include "src/bridge.h"

#if defined(SERIAL_RX_BUFFER_SIZE) && BUFFER_BYTES >= SERIAL_RX_BUFFER_SIZE
#error "config.h: BUFFER_BYTES must be less than this board's SERIAL_RX_BUFFER_SIZE"
#endif

bool port_receive(uint8_t *byte)
{
    int received = Serial.read();
    *byte = (uint8_t)received;
    return received >= 0;
}

bool port_send(uint8_t byte)
{
    return Serial.write(byte) == 1;
}

uint32_t port_milliseconds(void)
{
    return millis();
}

void setup()
{
    bridge_reset();
    pinMode(LED_BUILTIN, OUTPUT);
    Serial.begin(BAUD);
}

void loop()
{
    bridge_poll();
    digitalWrite(LED_BUILTIN, bridge_outputs_are_on());
}
