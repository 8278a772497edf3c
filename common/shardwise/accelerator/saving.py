"""The Accelerator's methods that save and load."""

import accelerate

save_state = accelerate.Accelerator.save_state
load_state = accelerate.Accelerator.load_state
save_model = accelerate.Accelerator.save_model
