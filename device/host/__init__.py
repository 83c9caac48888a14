"""The machine that this process runs on: its cores, memory, cgroups and NUMA nodes."""
