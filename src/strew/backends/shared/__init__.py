"""What the CPU and GPU back ends share: loop nests, and schedules made of them."""
