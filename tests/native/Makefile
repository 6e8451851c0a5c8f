# Builds the kernels without Python, for sanitizers and emulators:
#   make -C tests/native OUT=DIR [CXX=...] [EXTRA=flags] [SIMULATE_AVX512=1]
# SIMULATE_AVX512 simulates AMX as well.
# Then:  DIR/selftest [the instruction sets that must be usable ...]
CSRC := ../../csrc
ARCH := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine)))
FLAGS := $(shell cat $(CSRC)/flags.txt) -I$(CSRC) -Wall -Wextra -Werror -MMD $(EXTRA)

KERNELS := $(wildcard $(addprefix $(CSRC)/,core/*.cpp isa/*.cpp isa/$(ARCH)/*.cpp ops/*.cpp ops/*/*.cpp))
KERNELS := $(filter-out %/bindings.cpp,$(KERNELS))
OBJECTS := $(KERNELS:$(CSRC)/%.cpp=$(OUT)/%.o) $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))
OWN_FLAGS = $(shell sed -n '1s|^// flags:||p' $<)

ifdef SIMULATE_AVX512
SIMULATED := -mavx2 -mfma -mf16c -Wno-psabi
$(OUT)/isa/x86_64/avx512%o: OWN_FLAGS = $(SIMULATED) -include simulated_avx512.h
$(OUT)/isa/x86_64/amx.o: OWN_FLAGS = $(SIMULATED) -DNPU_OPS_SIMULATED_AMX -include simulated_amx.h
$(OUT)/isa/registry.o: OWN_FLAGS = -DNPU_OPS_SIMULATED_AMX '-D__builtin_cpu_supports(name)=true'
endif

$(OUT)/selftest: $(OBJECTS)
	$(CXX) $(EXTRA) $^ -l:libgomp.so.1 -o $@

$(OUT)/%.o: $(CSRC)/%.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(OWN_FLAGS) -c $< -o $@

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $< -o $@

-include $(OBJECTS:.o=.d)
