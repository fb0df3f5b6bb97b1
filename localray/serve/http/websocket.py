"""uvicorn's WebSocket protocol, which here also frees the slot of a client that has left."""

from __future__ import annotations

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol


class WebSocketConnection(WebSocketsSansIOProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        exchange = self.app_state["exchange"]
        if not self.handshake_complete:
            exchange.cancel()
        elif exchange.task:
            # The handler has time to tidy up. One that only sends might never notice by itself.
            patience = exchange.connection.options.client_timeout_s
            exchange.timer = self.loop.call_later(patience, exchange.cancel)
        super().connection_lost(exc)
