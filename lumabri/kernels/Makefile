# One library per instruction set, all from the same sources. library.py picks one at run time.
OUT      ?= .
PY       ?= python3
OBJECTS  ?= ../../build/kernels/$(notdir $(firstword $(CC)))
OPTIMIZE ?= -O3
TARGET   := $(shell $(CC) -dumpmachine 2>/dev/null)
MACHINE  := $(subst arm64,aarch64,$(firstword $(subst -, ,$(TARGET))))

ISAS_x86_64  := avx2 avxvnni avx512vnni
ISAS_aarch64 := neon neondot
ISAS         ?= scalar $(ISAS_$(MACHINE))

FLAGS_avx2       := -mavx2 -mfma -mf16c -mtune=skylake
FLAGS_avxvnni    := $(FLAGS_avx2) -mavxvnni
FLAGS_avx512vnni := $(FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni \
                    -mprefer-vector-width=512
FLAGS_neondot    ?= -march=armv8.2-a+dotprod

# Contraction would fuse a multiply and an add on some machines only. The other options change no
# result; they let loops with comparisons and square roots vectorise.
CONTRACT := -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-strict-aliasing -fopenmp-simd
FLAGS    := -std=gnu11 $(OPTIMIZE) -fPIC -pthread -Wall -Wextra $(if $(WERROR),-Werror) \
            $(if $(findstring clang,$(shell $(CC) --version)),-Wno-pass-failed,-fno-semantic-interposition) \
            $(CONTRACT) $(EXTRA_FLAGS)
# This file unrolls its own loops, so -O3 would only double the time to build it.
FLAGS_kept_product := $(subst -O3,-O2,$(OPTIMIZE))
# The libraries have the same names, which must not meet. On macOS they never do.
LINK     := $(if $(findstring linux,$(TARGET)),-Xlinker --version-script=exports.map \
            -Xlinker -Bsymbolic -z nodelete)
SOURCES  := $(wildcard c/*.c)

all: libraries $(OUT)/_ffi.py
libraries: $(ISAS:%=$(OUT)/libkernels-%.so)

define build_for
$(OBJECTS)/$(1)/%.o: c/%.c Makefile
	@mkdir -p $$(@D)
	$(CC) $(FLAGS) $(FLAGS_$(1)) $$(FLAGS_$$*) -DISA_$(1) -MMD -MP -c $$< -o $$@

$(OUT)/libkernels-$(1).so: $(SOURCES:c/%.c=$(OBJECTS)/$(1)/%.o) exports.map
	$(CC) $(FLAGS) -shared $(LINK) $$(filter %.o,$$^) -lm -o $$@.new && mv $$@.new $$@
endef
$(foreach isa,$(ISAS),$(eval $(call build_for,$(isa))))
-include $(wildcard $(OBJECTS)/*/*.d)

# The binding needs no compiler and no Python headers: cffi only records the declarations.
$(OUT)/_ffi.py: c/kernels.h
	grep -v '^#' $< | $(PY) -c "import cffi, sys; ffi = cffi.FFI(); ffi.cdef(sys.stdin.read()); \
		ffi.set_source('_ffi', None); ffi.emit_python_code('$@')" >/dev/null
	touch $@
