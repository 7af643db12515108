; The functions that a kernel calls in place of the GPU's own instructions: its position in the grid, barriers,
; exchanges between lanes, warp-wide operations, asynchronous copies and checked accesses. They are inlined into every
; kernel. The other files here are compiled only once.
;
; records.ll defines the types, and explains the numbers of their fields, of the reasons to wait and of the faults.

; These three are placeholders. Once everything is inlined, the simulator backend replaces their calls with the running
; Thread, with a distinct number for each call site, and with a branch out of the coroutine.
declare ptr @farm_sim_thread()
declare i64 @farm_sim_site()
declare void @farm_sim_leave()

declare hidden i64 @farm_sim_check(ptr, i64, i64, i64, i64, i64)
declare hidden void @farm_sim_fault(ptr, i64, i64, i64, i64)

; Returns the Run that this thread belongs to.
define internal ptr @run() alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %run = load ptr, ptr %thread
  ret ptr %run
}

define internal i32 @component(ptr %vector, i32 %axis) alwaysinline {
  %field = getelementptr i64, ptr %vector, i32 %axis
  %word = load i64, ptr %field
  %component = trunc i64 %word to i32
  ret i32 %component
}

define linkonce_odr i32 @farm_sim_grid_dim(i32 %axis) alwaysinline {
  %run = call ptr @run()
  %size = call i32 @component(ptr %run, i32 %axis)
  ret i32 %size
}

define linkonce_odr i32 @farm_sim_block_dim(i32 %axis) alwaysinline {
  %run = call ptr @run()
  %vector = getelementptr %Launch, ptr %run, i32 0, i32 1
  %size = call i32 @component(ptr %vector, i32 %axis)
  ret i32 %size
}

define linkonce_odr i32 @farm_sim_block_id(i32 %axis) alwaysinline {
  %run = call ptr @run()
  %vector = getelementptr %Launch, ptr %run, i32 0, i32 2
  %id = call i32 @component(ptr %vector, i32 %axis)
  ret i32 %id
}

define linkonce_odr i32 @farm_sim_thread_id(i32 %axis) alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %vector = getelementptr %Thread, ptr %thread, i32 0, i32 1
  %id = call i32 @component(ptr %vector, i32 %axis)
  ret i32 %id
}

define linkonce_odr i32 @farm_sim_subgroup_size() alwaysinline {
  %run = call ptr @run()
  %field = getelementptr %Launch, ptr %run, i32 0, i32 3
  %size = call i32 @component(ptr %field, i32 0)
  ret i32 %size
}

define linkonce_odr i32 @farm_sim_lane_id() alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %field = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %number = call i32 @component(ptr %field, i32 0)
  %lanes = call i32 @farm_sim_subgroup_size()
  %last = sub i32 %lanes, 1
  %lane = and i32 %number, %last
  ret i32 %lane
}

; Returns the address of the kernel's argument with this number.
define linkonce_odr ptr @farm_sim_argument(i64 %number) alwaysinline {
  %run = call ptr @run()
  %field = getelementptr %Launch, ptr %run, i32 0, i32 4
  %arguments = load ptr, ptr %field
  %slot = getelementptr ptr, ptr %arguments, i64 %number
  %argument = load ptr, ptr %slot
  ret ptr %argument
}

; Checks an access, and returns the address to make it at. accesses.ll describes the arguments.
define linkonce_odr i64 @farm_sim_access(i64 %origin, i64 %address, i64 %bytes, i64 %alignment, i64 %kind) alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %real = call i64 @farm_sim_check(ptr %thread, i64 %origin, i64 %address, i64 %bytes, i64 %alignment, i64 %kind)
  ret i64 %real
}

; Suspends the thread until the scheduler resumes it. Its Thread records the reason (1 a block's barrier, 2 an
; exchange, 3 a warp's barrier), the lanes that it waits for, and the word that it offers them.
define internal void @wait(i64 %reason, i64 %lanes, i32 %word) alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %site = call i64 @farm_sim_site()
  call void @farm_sim_wait(ptr %thread, i64 %reason, i64 %site, i64 %lanes, i32 %word)
  call void @suspend()
  ret void
}

define internal void @suspend() alwaysinline {
  %outcome = call i8 @llvm.coro.suspend(token none, i1 false)
  %is_resumed = icmp eq i8 %outcome, 0
  br i1 %is_resumed, label %resumed, label %suspended
suspended:
  call void @farm_sim_leave()
  unreachable
resumed:
  ret void
}

declare hidden void @farm_sim_wait(ptr, i64, i64, i64, i32)

define linkonce_odr void @farm_sim_barrier() alwaysinline {
  call void @wait(i64 1, i64 0, i32 0)
  ret void
}

; Offers a word to the other lanes in a mask, and waits for theirs. A mask of 0 means whichever lanes come here
; together. Returns the lanes that took part. Like a real shuffle, it does not order memory accesses.
define linkonce_odr i64 @farm_sim_exchange(i32 %word, i64 %lanes) alwaysinline {
  call void @wait(i64 2, i64 %lanes, i32 %word)
  %run = call ptr @run()
  %field = getelementptr %Run, ptr %run, i32 0, i32 9
  %group = load i64, ptr %field
  ret i64 %group
}

; Returns the word that a lane offered in the exchange that this thread has just left. A lane that took no part gives
; 0xDBDBDBDB, which warps.ll fills in. A GPU leaves that word undefined,
; so a kernel that uses it should go visibly wrong.
define linkonce_odr i32 @farm_sim_peek(i32 %lane) alwaysinline {
  %run = call ptr @run()
  %bounded = and i32 %lane, 63
  %field = getelementptr %Run, ptr %run, i32 0, i32 8, i32 %bounded
  %word = load i32, ptr %field
  ret i32 %word
}

; Waits for the lanes in a mask. Unlike an exchange, this orders memory accesses. The race check takes it
; to order those of the whole warp, so it can miss a race with a lane outside the mask.
define linkonce_odr void @farm_sim_warp_barrier(i64 %lanes) alwaysinline {
  call void @wait(i64 3, i64 %lanes, i32 0)
  ret void
}

; Returns the address of a byte of the registers in which this thread passes values to and from a warp-wide operation.
; The address space is that of private memory, so that the accesses are not checked.
define linkonce_odr ptr addrspace(5) @farm_sim_registers(i64 %byte) alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %field = getelementptr %Thread, ptr %thread, i32 0, i32 11, i64 %byte
  %private = addrspacecast ptr %field to ptr addrspace(5)
  ret ptr addrspace(5) %private
}

declare hidden void @farm_sim_join(ptr, i64, ptr, i64)
declare hidden void @farm_sim_warp_multiply(ptr, i64)
declare hidden void @farm_sim_warp_load_matrices(ptr, i64)

; Waits for every lane of the warp. The scheduler then calls %function once, with the warp's first Thread and
; %argument, before any lane goes on. It does not order memory accesses.
define linkonce_odr void @farm_sim_warp_operation(ptr %function, i64 %argument) alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %site = call i64 @farm_sim_site()
  call void @farm_sim_join(ptr %thread, i64 %site, ptr %function, i64 %argument)
  call void @suspend()
  ret void
}

; Runs a matrix instruction on the lanes' registers. matrices.ll defines the record that describes it.
define linkonce_odr void @farm_sim_multiply(ptr %record) alwaysinline {
  %address = ptrtoint ptr %record to i64
  call void @farm_sim_warp_operation(ptr @farm_sim_warp_multiply, i64 %address)
  ret void
}

; Does what `ldmatrix` does. Only the first %count words of the result mean anything.
define linkonce_odr <4 x i32> @farm_sim_load_matrices(i32 %row, i64 %count, i1 %is_transposed) alwaysinline {
  %operand = call ptr addrspace(5) @farm_sim_registers(i64 0)
  store i32 %row, ptr addrspace(5) %operand
  %flag = select i1 %is_transposed, i64 8, i64 0
  %form = or i64 %count, %flag
  call void @farm_sim_warp_operation(ptr @farm_sim_warp_load_matrices, i64 %form)
  %results = call ptr addrspace(5) @farm_sim_registers(i64 16)
  %words = load <4 x i32>, ptr addrspace(5) %results, align 8
  ret <4 x i32> %words
}

declare hidden void @farm_sim_start_copy(ptr, i64, i64, i64, i64, i64)
declare hidden void @farm_sim_land_copies(ptr, i64)

; Starts an asynchronous copy to shared memory. copies.ll describes the arguments. A caller passes -1 for %origin, and
; simulator/checks.py puts the origin of %from in its place.
define linkonce_odr void @farm_sim_copy(i64 %origin, i64 %from, i32 %to, i64 %bytes, i64 %read) alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %target = zext i32 %to to i64
  call void @farm_sim_start_copy(ptr %thread, i64 %origin, i64 %from, i64 %target, i64 %bytes, i64 %read)
  ret void
}

define linkonce_odr void @farm_sim_commit_copies() alwaysinline {
  %thread = call ptr @farm_sim_thread()
  %field = getelementptr %Thread, ptr %thread, i32 0, i32 13
  %before = load i64, ptr %field
  %groups = add i64 %before, 1
  store i64 %groups, ptr %field
  ret void
}

; Waits for all of this thread's groups of copies but the latest %pending.
define linkonce_odr void @farm_sim_wait_for_copies(i64 %pending) alwaysinline {
  %thread = call ptr @farm_sim_thread()
  call void @farm_sim_land_copies(ptr %thread, i64 %pending)
  ret void
}

; Lets other threads run until the word at an address of this process is no longer %word, or none of them can go on.
; The block must have an Extension.
define linkonce_odr void @farm_sim_watch(i64 %address, i32 %word) alwaysinline {
  call void @wait(i64 -1, i64 %address, i32 %word)
  ret void
}

define linkonce_odr void @farm_sim_exit() alwaysinline {
  call void @farm_sim_leave()
  unreachable
}

; Records a fault of kind 8, a trap, and ends the thread. It has no address or size, and -1 names no other thread.
define linkonce_odr void @farm_sim_trap() alwaysinline {
  %thread = call ptr @farm_sim_thread()
  call void @farm_sim_fault(ptr %thread, i64 8, i64 0, i64 0, i64 -1)
  call void @farm_sim_leave()
  unreachable
}
