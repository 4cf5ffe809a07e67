from segwright.networks.architecture import round_up_shape as round_up_shape
