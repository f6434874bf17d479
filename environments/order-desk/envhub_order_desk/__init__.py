"""Take a simulated customer's order with menu and cart tools."""

from envhub_order_desk.env import OrderDesk

__all__ = ["OrderDesk"]
