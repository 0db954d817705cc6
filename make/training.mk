# The Fashion-MNIST example. DATA names a folder with the data set; TRAIN holds further options for train.lua.

DATA :=
TRAIN :=
export DATA

.PHONY: train train-packages

train-packages:
	@$(APT) $(call missing-lua,luajit) lua-argparse zlib1g libopenblas0-pthread $(if $(value DATA),,dataset-fashion-mnist)

# The products are too small to gain from BLAS's own threads.
train: train-packages $(call module-for,luajit)
	$(call with-module,luajit) OPENBLAS_NUM_THREADS=1 luajit examples/fashion_mnist/train.lua --ranks 4 \
		--checkpoint build/fashion-mnist.safetensors $${DATA:+--data "$$DATA"} $(TRAIN)
