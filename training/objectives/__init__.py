"""The training objective of each network. `registry` builds one."""
