; The warp-wide operations on matrices. warps.ll calls one when every lane of a warp has come to it, with the warp's
; first Thread. Each takes its operands from the lanes' registers, and leaves its results there.
; This file is an object of its own, which is compiled and linked only for kernels that use it.

declare hidden i64 @farm_sim_check(ptr, i64, i64, i64, i64, i64)

; A Fragments says how one matrix is spread over the lanes. simulator/fragments.py writes these.
%Fragments = type {
  i64,  ; 0: the type of its elements, as @farm_sim_decode numbers them
  i64,  ; 1: the byte of a lane's registers at which its elements start
  i64,  ; 2: the elements in each lane
  ptr   ; 3: for each lane and element, an i16 position in the row-major matrix; negated less 1 if an earlier lane has it
}

; A Multiply describes one matrix instruction. None of its matrices has more than 1024 elements.
%Multiply = type {
  [3 x %Fragments],  ; 0: the left operand, the right operand and the sums
  i64,               ; 1: lanes
  i64,               ; 2: M
  i64,               ; 3: N, which is a multiple of 8
  i64                ; 4: K
}

; Returns the value of a small float, taking every exponent for that of a finite number.
define internal double @finite(i64 %bits, i64 %width, i64 %fraction_bits, i64 %bias) nounwind alwaysinline {
  %sign_at = sub i64 %width, 1
  %sign = lshr i64 %bits, %sign_at
  %sign_in_place = shl i64 %sign, %sign_at
  %magnitude = xor i64 %bits, %sign_in_place
  %stored_exponent = lshr i64 %magnitude, %fraction_bits
  %exponent = call i64 @llvm.umax.i64(i64 %stored_exponent, i64 1)
  ; Taking away all but 1 of the exponent leaves the leading bit, which a subnormal number lacks.
  %excess = sub i64 %exponent, 1
  %excess_in_place = shl i64 %excess, %fraction_bits
  %significand = sub i64 %magnitude, %excess_in_place
  %lowered = add i64 %bias, %fraction_bits
  %power = sub i64 %exponent, %lowered
  %biased = add i64 %power, 1023
  %scale_exponent = shl i64 %biased, 52
  %scale_sign = shl i64 %sign, 63
  %scale_bits = or i64 %scale_exponent, %scale_sign
  %scale = bitcast i64 %scale_bits to double
  %whole = sitofp i64 %significand to double
  %value = fmul double %whole, %scale
  ret double %value
}

; Returns element %index of an array as a double, which holds every type exactly. simulator/fragments.py names the types.
define hidden double @farm_sim_decode(i64 %type, ptr %array, i64 %index) nounwind alwaysinline {
entry:
  %at_1 = getelementptr i8, ptr %array, i64 %index
  %at_2 = getelementptr i16, ptr %array, i64 %index
  %at_4 = getelementptr i32, ptr %array, i64 %index
  switch i64 %type, label %byte [
    i64 0, label %f64  i64 1, label %word  i64 2, label %word  i64 3, label %word  i64 4, label %i32  i64 5, label %i32
    i64 6, label %f16  i64 7, label %bf16
  ]
f64:
  %at_8 = getelementptr double, ptr %array, i64 %index
  %double = load double, ptr %at_8, align 1
  ret double %double
word:
  ; Type 1 is f32. Types 2 and 3 are tf32, which drops 13 bits, and type 3 rounds first, with ties away from zero.
  %bits = load i32, ptr %at_4, align 1
  %as_given = bitcast i32 %bits to float
  %is_nan = fcmp uno float %as_given, 0.0
  %rounds = icmp eq i64 %type, 3
  %nudged = add i32 %bits, 4096
  %quieted = or i32 %bits, 4194304
  %rounded = select i1 %is_nan, i32 %quieted, i32 %nudged
  %unshortened = select i1 %rounds, i32 %rounded, i32 %bits
  %shortened = and i32 %unshortened, -8192
  %is_f32 = icmp eq i64 %type, 1
  %word_bits = select i1 %is_f32, i32 %bits, i32 %shortened
  br label %f32
bf16:
  %upper = load i16, ptr %at_2, align 1
  %upper_word = zext i16 %upper to i32
  %bf16_bits = shl i32 %upper_word, 16
  br label %f32
f32:
  %float_bits = phi i32 [ %word_bits, %word ], [ %bf16_bits, %bf16 ]
  %float = bitcast i32 %float_bits to float
  %widened = fpext float %float to double
  ret double %widened
i32:
  %integer = load i32, ptr %at_4, align 1
  %of_integer = sitofp i32 %integer to double
  ret double %of_integer
f16:
  %short = load i16, ptr %at_2, align 1
  %f16_bits = zext i16 %short to i64
  br label %half
byte:
  %narrow = load i8, ptr %at_1
  %byte_bits = zext i8 %narrow to i64
  ; An f8E5M2 is the upper half of an f16.
  %e5m2_bits = shl i64 %byte_bits, 8
  switch i64 %type, label %fnuz [ i64 8, label %i8  i64 9, label %u8  i64 10, label %half  i64 11, label %e4m3 ]
i8:
  %of_signed = sitofp i8 %narrow to double
  ret double %of_signed
u8:
  %of_unsigned = uitofp i8 %narrow to double
  ret double %of_unsigned
half:
  %half_bits = phi i64 [ %f16_bits, %f16 ], [ %e5m2_bits, %byte ]
  %half_finite = call double @finite(i64 %half_bits, i64 16, i64 10, i64 15)
  %half_magnitude = and i64 %half_bits, 32767
  %is_finite = icmp ult i64 %half_magnitude, 31744
  br i1 %is_finite, label %ordinary, label %special
ordinary:
  ret double %half_finite
special:
  %is_infinite = icmp eq i64 %half_magnitude, 31744
  %factor = select i1 %is_infinite, double 0x7FF0000000000000, double 0x7FF8000000000000
  %half_special = fmul double %half_finite, %factor
  ret double %half_special
e4m3:
  %e4m3_finite = call double @finite(i64 %byte_bits, i64 8, i64 3, i64 7)
  %e4m3_magnitude = and i64 %byte_bits, 127
  %e4m3_is_nan = icmp eq i64 %e4m3_magnitude, 127
  %of_e4m3 = select i1 %e4m3_is_nan, double 0x7FF8000000000000, double %e4m3_finite
  ret double %of_e4m3
fnuz:
  ; Type 12 is f8E4M3FNUZ and 13 is f8E5M2FNUZ. Their only NaN has the bits of a negative zero.
  %has_3_bits = icmp eq i64 %type, 12
  %fraction_bits = select i1 %has_3_bits, i64 3, i64 2
  %bias = select i1 %has_3_bits, i64 8, i64 16
  %fnuz_finite = call double @finite(i64 %byte_bits, i64 8, i64 %fraction_bits, i64 %bias)
  %fnuz_is_nan = icmp eq i64 %byte_bits, 128
  %of_fnuz = select i1 %fnuz_is_nan, double 0x7FF8000000000000, double %fnuz_finite
  ret double %of_fnuz
}

; Stores a sum as element %index of an array of f64 (type 0), f32 (1), i32 that wraps (4) or i32 that saturates (5).
define hidden void @farm_sim_encode(i64 %type, ptr %array, i64 %index, double %sum) nounwind alwaysinline {
entry:
  %at_4 = getelementptr i32, ptr %array, i64 %index
  switch i64 %type, label %f32 [ i64 0, label %f64  i64 4, label %wrap  i64 5, label %saturate ]
f32:
  %float = fptrunc double %sum to float
  store float %float, ptr %at_4, align 1
  ret void
f64:
  %at_8 = getelementptr double, ptr %array, i64 %index
  store double %sum, ptr %at_8, align 1
  ret void
wrap:
  %exact = call i64 @llvm.fptosi.sat.i64.f64(double %sum)
  %wrapped = trunc i64 %exact to i32
  store i32 %wrapped, ptr %at_4, align 1
  ret void
saturate:
  %saturated = call i32 @llvm.fptosi.sat.i32.f64(double %sum)
  store i32 %saturated, ptr %at_4, align 1
  ret void
}

; Collects the lanes' fragments into a matrix of doubles or, with %hands_out, does the reverse.
; An element that two lanes must both hold becomes NaN if they disagree, so that the kernel goes visibly wrong.
define internal void @transfer(ptr %warp, i64 %lanes, ptr %fragments, ptr %matrix, i1 %hands_out) nounwind noinline {
entry:
  %record = load %Fragments, ptr %fragments
  %type = extractvalue %Fragments %record, 0
  %start = extractvalue %Fragments %record, 1
  %elements = extractvalue %Fragments %record, 2
  %positions = extractvalue %Fragments %record, 3
  br label %each_lane
each_lane:
  %lane = phi i64 [ 0, %entry ], [ %next_lane, %lane_done ]
  %registers = getelementptr %Thread, ptr %warp, i64 %lane, i32 11, i64 %start
  %first = mul i64 %lane, %elements
  br label %each_element
each_element:
  %element = phi i64 [ 0, %each_lane ], [ %next_element, %element_done ]
  %number = add i64 %first, %element
  %slot = getelementptr i16, ptr %positions, i64 %number
  %position = load i16, ptr %slot
  %cell = getelementptr double, ptr %matrix, i16 %position
  br i1 %hands_out, label %hand_out, label %collect
hand_out:
  %sum = load double, ptr %cell
  call void @farm_sim_encode(i64 %type, ptr %registers, i64 %element, double %sum)
  br label %element_done
collect:
  %value = call double @farm_sim_decode(i64 %type, ptr %registers, i64 %element)
  %is_repeat = icmp slt i16 %position, 0
  br i1 %is_repeat, label %compare, label %keep
keep:
  store double %value, ptr %cell
  br label %element_done
compare:
  %earlier_position = xor i16 %position, -1
  %earlier_cell = getelementptr double, ptr %matrix, i16 %earlier_position
  %earlier = load double, ptr %earlier_cell
  %agrees = fcmp oeq double %earlier, %value
  %agreed = select i1 %agrees, double %earlier, double 0x7FF8000000000000
  store double %agreed, ptr %earlier_cell
  br label %element_done
element_done:
  %next_element = add i64 %element, 1
  %has_more_elements = icmp ult i64 %next_element, %elements
  br i1 %has_more_elements, label %each_element, label %lane_done
lane_done:
  %next_lane = add i64 %lane, 1
  %has_more_lanes = icmp ult i64 %next_lane, %lanes
  br i1 %has_more_lanes, label %each_lane, label %done
done:
  ret void
}

; Computes sums += lhs @ rhs on row-major matrices of doubles. %n is a multiple of 8.
define hidden void @farm_sim_matmul(ptr %lhs, ptr %rhs, ptr %sums, i64 %m, i64 %n, i64 %k) nounwind noinline {
entry:
  %count = mul i64 %m, %n
  br label %each_vector
each_vector:
  %position = phi i64 [ 0, %entry ], [ %next_position, %store ]
  %row = udiv i64 %position, %n
  %column = urem i64 %position, %n
  %row_start = mul i64 %row, %k
  %lhs_row = getelementptr double, ptr %lhs, i64 %row_start
  %rhs_columns = getelementptr double, ptr %rhs, i64 %column
  %place = getelementptr double, ptr %sums, i64 %position
  %before = load <8 x double>, ptr %place, align 8
  br label %each_k
each_k:
  %step = phi i64 [ 0, %each_vector ], [ %next_step, %each_k ]
  %so_far = phi <8 x double> [ %before, %each_vector ], [ %total, %each_k ]
  %left_place = getelementptr double, ptr %lhs_row, i64 %step
  %left = load <1 x double>, ptr %left_place, align 8
  %lefts = shufflevector <1 x double> %left, <1 x double> poison, <8 x i32> zeroinitializer
  %right_start = mul i64 %step, %n
  %right_place = getelementptr double, ptr %rhs_columns, i64 %right_start
  %rights = load <8 x double>, ptr %right_place, align 8
  %products = fmul <8 x double> %lefts, %rights
  %total = fadd <8 x double> %so_far, %products
  %next_step = add i64 %step, 1
  %has_more_steps = icmp ult i64 %next_step, %k
  br i1 %has_more_steps, label %each_k, label %store
store:
  store <8 x double> %total, ptr %place, align 8
  %next_position = add i64 %position, 8
  %has_more = icmp ult i64 %next_position, %count
  br i1 %has_more, label %each_vector, label %done
done:
  ret void
}

; Runs the matrix instruction whose Multiply is at %address. It sums in f64, and rounds once at the end.
define hidden void @farm_sim_warp_multiply(ptr %warp, i64 %address) nounwind {
  %lhs = alloca [1024 x double]
  %rhs = alloca [1024 x double]
  %sums = alloca [1024 x double]
  %multiply = inttoptr i64 %address to ptr
  %record = load %Multiply, ptr %multiply
  %lanes = extractvalue %Multiply %record, 1
  %m = extractvalue %Multiply %record, 2
  %n = extractvalue %Multiply %record, 3
  %k = extractvalue %Multiply %record, 4
  %of_rhs = getelementptr %Fragments, ptr %multiply, i64 1
  %of_sums = getelementptr %Fragments, ptr %multiply, i64 2
  call void @transfer(ptr %warp, i64 %lanes, ptr %multiply, ptr %lhs, i1 false)
  call void @transfer(ptr %warp, i64 %lanes, ptr %of_rhs, ptr %rhs, i1 false)
  call void @transfer(ptr %warp, i64 %lanes, ptr %of_sums, ptr %sums, i1 false)
  call void @farm_sim_matmul(ptr %lhs, ptr %rhs, ptr %sums, i64 %m, i64 %n, i64 %k)
  call void @transfer(ptr %warp, i64 %lanes, ptr %of_sums, ptr %sums, i1 true)
  ret void
}

; Reads 8 by 8 matrices of 16-bit elements from shared memory, as `ldmatrix` does. The low three bits of %form count
; them, and bit 3 transposes them. Lane 8 * i + r has the address of row r of matrix i in its first word, and the read
; counts as that lane's. Each lane receives a word of each matrix, from byte 16 of its registers on.
define hidden void @farm_sim_warp_load_matrices(ptr %warp, i64 %form) nounwind {
entry:
  %count = and i64 %form, 7
  %rows = shl i64 %count, 3
  %is_transposed = icmp uge i64 %form, 8
  br label %each_row
each_row:
  %supplier = phi i64 [ 0, %entry ], [ %next_supplier, %row_done ]
  %thread = getelementptr %Thread, ptr %warp, i64 %supplier
  %address_field = getelementptr %Thread, ptr %thread, i32 0, i32 11
  %word = load i32, ptr %address_field
  %address = zext i32 %word to i64
  %real = call i64 @farm_sim_check(ptr %thread, i64 -2, i64 %address, i64 16, i64 16, i64 0)
  %data = inttoptr i64 %real to ptr
  %matrix = lshr i64 %supplier, 3
  %row = and i64 %supplier, 7
  br label %each_column
each_column:
  %column = phi i64 [ 0, %each_row ], [ %next_column, %each_column ]
  %source = getelementptr i16, ptr %data, i64 %column
  %element = load i16, ptr %source
  ; Four lanes share a row of the result, and each holds two adjacent elements of it.
  %major = select i1 %is_transposed, i64 %column, i64 %row
  %minor = select i1 %is_transposed, i64 %row, i64 %column
  %first_lane = shl i64 %major, 2
  %pair = lshr i64 %minor, 1
  %lane = or i64 %first_lane, %pair
  %half = and i64 %minor, 1
  %results = getelementptr %Thread, ptr %warp, i64 %lane, i32 11, i64 16
  %target = getelementptr [2 x i16], ptr %results, i64 %matrix, i64 %half
  store i16 %element, ptr %target
  %next_column = add i64 %column, 1
  %has_more_columns = icmp ult i64 %next_column, 8
  br i1 %has_more_columns, label %each_column, label %row_done
row_done:
  %next_supplier = add i64 %supplier, 1
  %has_more_rows = icmp ult i64 %next_supplier, %rows
  br i1 %has_more_rows, label %each_row, label %done
done:
  ret void
}
