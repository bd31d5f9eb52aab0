"""Open a VISA resource by name. Nothing here searches for instruments."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyvisa
from pyvisa.constants import ResourceAttribute, StatusCode
from pyvisa.resources import MessageBasedResource, SerialInstrument, TCPIPSocket

from firmware_bridge.errors import BridgeError

_OPEN_TIMEOUT_MS = 3000


def open_resource(name: str, baud: int | None = None) -> MessageBasedResource:
    """With lines that end in a line feed. That it opens does not prove that anything is there."""
    try:
        # The manager is shared by the whole process, so it is never closed.
        resource = pyvisa.ResourceManager().open_resource(name, open_timeout=_OPEN_TIMEOUT_MS)
    except Exception as error:  # back ends raise plain Exception too
        raise BridgeError(
            f"cannot open {name}: {error}; check the cable, and the name, which is like "
            "TCPIP::192.168.0.9::5025::SOCKET or ASRL/dev/ttyUSB0::INSTR"
        ) from None
    if not isinstance(resource, MessageBasedResource):
        resource.close()
        raise BridgeError(f"{name} is not an instrument that takes messages")
    with noticing_loss(name):
        resource.read_termination = resource.write_termination = "\n"
        if baud and isinstance(resource, SerialInstrument):
            resource.baud_rate = baud
        if isinstance(resource, TCPIPSocket):  # or what came before a timeout is dropped
            resource.set_visa_attribute(ResourceAttribute.suppress_end_enabled, False)
    return resource


@contextmanager
def patiently(name: str) -> Iterator[None]:
    """As `noticing_loss`, but a timeout only ends the block: the caller has the deadline."""
    with noticing_loss(name):
        try:
            yield
        except pyvisa.VisaIOError as error:
            if error.error_code != StatusCode.error_timeout:
                raise


@contextmanager
def noticing_loss(name: str) -> Iterator[None]:
    try:
        yield
    except ConnectionRefusedError:
        raise BridgeError(f"nothing is listening at {name}; check the address and port") from None
    except (OSError, pyvisa.Error) as error:
        raise BridgeError(
            f"lost the link to {name} ({error}); check the cable and connect again"
        ) from None
