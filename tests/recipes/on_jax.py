import devices
import jax

jax.distributed.initialize()
chosen = jax.config.read("jax_cuda_visible_devices")
devices.report(jax.process_index(), jax.process_count(), [int(device) for device in chosen.split(",")])
