"""An OPC UA client that only browses, reads and subscribes."""
