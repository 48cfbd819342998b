"""Front ends check a framework's arguments and build IR. They know no back end."""
