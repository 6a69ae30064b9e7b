# Builds the interpreter for this machine's CPU. The Python package runs it on first use.
BUILD ?= ../../build/ptx_interpreter/manual

CXXFLAGS := -std=c++20 -O2 -march=native -fPIC -fvisibility=hidden -fwrapv -fno-strict-aliasing \
	-fno-math-errno -fno-trapping-math -fopenmp-simd -mprefer-vector-width=512 \
	-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
OBJECTS := $(patsubst src/%.cpp,$(BUILD)/%.o,$(wildcard src/*.cpp))

# These hold the loops over lanes and matrices.
VECTORISED := clock matrix memory ops_bits ops_convert ops_float ops_integer ops_move product warp
$(VECTORISED:%=$(BUILD)/%.o): CXXFLAGS += -O3

$(BUILD)/libptx_interpreter.so: $(OBJECTS)
	$(CXX) -shared -o $@.tmp $^
	mv $@.tmp $@

$(BUILD)/%.o: src/%.cpp Makefile
	@mkdir -p $(BUILD)
	$(CXX) $(CXXFLAGS) -MMD -MP -c -o $@ $<

-include $(OBJECTS:.o=.d)
