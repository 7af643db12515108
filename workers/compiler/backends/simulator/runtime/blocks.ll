; The scheduler. @farm_sim_launch, at the end, runs one block after another on the calling thread. Within a block it
; runs each warp in turn up to the next barrier, and then starts again from the first warp. Nothing preempts a
; thread, so one that spins on memory until another thread or block writes it may never end.

; Returns the memory for a thread's coroutine. The threads of later blocks use it again.
define hidden ptr @farm_sim_frame(ptr %thread, i64 %bytes) nounwind {
entry:
  %field = getelementptr %Thread, ptr %thread, i32 0, i32 7
  %old = load ptr, ptr %field
  %is_first = icmp eq ptr %old, null
  br i1 %is_first, label %allocate, label %done
allocate:
  %new = call ptr @calloc(i64 %bytes, i64 1)
  store ptr %new, ptr %field
  %has_failed = icmp eq ptr %new, null
  br i1 %has_failed, label %fault, label %done
fault:
  call void @farm_sim_fault(ptr %thread, i64 9, i64 0, i64 %bytes, i64 -1)
  br label %done
done:
  %frame = load ptr, ptr %field
  ret ptr %frame
}

define internal i64 @volume(ptr %extents) nounwind {
  %all = load [3 x i64], ptr %extents
  %x = extractvalue [3 x i64] %all, 0
  %y = extractvalue [3 x i64] %all, 1
  %z = extractvalue [3 x i64] %all, 2
  %area = mul i64 %x, %y
  %volume = mul i64 %area, %z
  ret i64 %volume
}

; Converts a linear number to x, y and z, and stores them at %position.
define internal void @locate(ptr %position, ptr %extents, i64 %number) nounwind {
  %all = load [3 x i64], ptr %extents
  %width = extractvalue [3 x i64] %all, 0
  %height = extractvalue [3 x i64] %all, 1
  %x = urem i64 %number, %width
  %row = udiv i64 %number, %width
  %y = urem i64 %row, %height
  %z = udiv i64 %row, %height
  %with_x = insertvalue [3 x i64] poison, i64 %x, 0
  %with_y = insertvalue [3 x i64] %with_x, i64 %y, 1
  %whole = insertvalue [3 x i64] %with_y, i64 %z, 2
  store [3 x i64] %whole, ptr %position
  ret void
}

define internal i1 @has_faulted(ptr %run) nounwind {
  %fault = getelementptr %Launch, ptr %run, i32 0, i32 9
  %kind = load i64, ptr %fault
  %has_faulted = icmp ne i64 %kind, 0
  ret i1 %has_faulted
}

; Runs every thread of the block until it has ended or waits at a barrier. %step starts or resumes one thread.
define internal void @run_to_barrier(ptr %run, ptr %threads, i64 %count, ptr %step) nounwind noinline {
entry:
  %now = call i64 @tick(ptr %run)
  %barrier_field = getelementptr %Run, ptr %run, i32 0, i32 3
  store i64 %now, ptr %barrier_field
  %size_field = getelementptr %Launch, ptr %run, i32 0, i32 3
  %warp_size = load i64, ptr %size_field
  br label %each_warp
each_warp:
  %first = phi i64 [ 0, %entry ], [ %next_first, %settle ]
  %warp = getelementptr %Thread, ptr %threads, i64 %first
  %left = sub i64 %count, %first
  %lanes = call i64 @llvm.umin.i64(i64 %left, i64 %warp_size)
  br label %each_lane
each_lane:
  %lane = phi i64 [ 0, %each_warp ], [ %next_lane, %each_lane ]
  %thread = getelementptr %Thread, ptr %warp, i64 %lane
  call void %step(ptr %thread)
  %next_lane = add i64 %lane, 1
  %has_more_lanes = icmp ult i64 %next_lane, %lanes
  br i1 %has_more_lanes, label %each_lane, label %settle
settle:
  call void @run_warp(ptr %warp, i64 %lanes)
  %next_first = add i64 %first, %lanes
  %has_more_warps = icmp ult i64 %next_first, %count
  br i1 %has_more_warps, label %each_warp, label %done
done:
  call void @run_watchers(ptr %run, ptr %threads, i64 %count)
  ret void
}

; Says whether all the threads wait at the same barrier. If they do not, and have not all ended, it records a fault.
; So it is a fault for one thread to end while others wait, which inside a warp it is not.
define internal i1 @have_met(ptr %threads, i64 %count) nounwind {
entry:
  %first_field = getelementptr %Thread, ptr %threads, i32 0, i32 4
  %first_site = load i64, ptr %first_field
  %first_waits = icmp ne i64 %first_site, 0
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %advance ]
  %thread = getelementptr %Thread, ptr %threads, i64 %number
  %site_field = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %site = load i64, ptr %site_field
  %agrees = icmp eq i64 %site, %first_site
  br i1 %agrees, label %advance, label %fault
advance:
  %next = add i64 %number, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %each, label %done
done:
  ret i1 %first_waits
fault:
  %waiting = select i1 %first_waits, ptr %threads, ptr %thread
  %absent = select i1 %first_waits, i64 %number, i64 0
  call void @farm_sim_fault(ptr %waiting, i64 6, i64 0, i64 0, i64 %absent)
  ret i1 false
}

define internal void @run_block(ptr %run, ptr %threads, i64 %count, ptr %kernel) nounwind {
entry:
  %now = call i64 @tick(ptr %run)
  %started_field = getelementptr %Run, ptr %run, i32 0, i32 2
  store i64 %now, ptr %started_field
  br label %round
round:
  %step = phi ptr [ %kernel, %entry ], [ @resume, %meet ]
  call void @run_to_barrier(ptr %run, ptr %threads, i64 %count, ptr %step)
  %has_faulted = call i1 @has_faulted(ptr %run)
  br i1 %has_faulted, label %done, label %meet
meet:
  %have_met = call i1 @have_met(ptr %threads, i64 %count)
  br i1 %have_met, label %round, label %done
done:
  call void @land_all_copies(ptr %threads, i64 %count)
  call void @end_extension(ptr %run, ptr %threads)
  ret void
}

; Fills in the Memory of shared memory and of each buffer. build.py substitutes the address of shared memory.
define internal void @map_memories(ptr %run, ptr %memories, i64 %count) nounwind {
entry:
  %memories_field = getelementptr %Run, ptr %run, i32 0, i32 6
  store ptr %memories, ptr %memories_field
  %launch = load %Launch, ptr %run
  %shared_pointer = extractvalue %Launch %launch, 5
  %shared_data = ptrtoint ptr %shared_pointer to i64
  %shared_bytes = extractvalue %Launch %launch, 10
  %shared = getelementptr %Run, ptr %run, i32 0, i32 5
  call void @map(ptr %shared, i64 $SHARED_START, i64 %shared_bytes, i64 %shared_data)
  %buffers = extractvalue %Launch %launch, 6
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %each ]
  %has_more = icmp ult i64 %number, %count
  br i1 %has_more, label %each, label %done
each:
  %slot = getelementptr [2 x i64], ptr %buffers, i64 %number
  %bounds = load [2 x i64], ptr %slot
  %start = extractvalue [2 x i64] %bounds, 0
  %end = extractvalue [2 x i64] %bounds, 1
  %size = sub i64 %end, %start
  %memory = getelementptr %Memory, ptr %memories, i64 %number
  call void @map(ptr %memory, i64 %start, i64 %size, i64 %start)
  %next = add i64 %number, 1
  br label %test
done:
  ret void
}

define internal void @map(ptr %memory, i64 %start, i64 %size, i64 %data) nounwind {
  %with_start = insertvalue %Memory zeroinitializer, i64 %start, 0
  %with_size = insertvalue %Memory %with_start, i64 %size, 1
  %whole = insertvalue %Memory %with_size, i64 %data, 2
  store %Memory %whole, ptr %memory
  ret void
}

define internal void @clean_up(ptr %run, ptr %memories, i64 %buffer_count, ptr %threads, i64 %count) nounwind {
entry:
  %shared = getelementptr %Run, ptr %run, i32 0, i32 5
  call void @free_shadow(ptr %shared)
  br label %each_thread
each_thread:
  %thread = phi i64 [ 0, %entry ], [ %next_thread, %each_thread ]
  %frame_field = getelementptr %Thread, ptr %threads, i64 %thread, i32 7
  %frame = load ptr, ptr %frame_field
  call void @free(ptr %frame)
  %next_thread = add i64 %thread, 1
  %has_more_threads = icmp ult i64 %next_thread, %count
  br i1 %has_more_threads, label %each_thread, label %test
test:
  %buffer = phi i64 [ 0, %each_thread ], [ %next_buffer, %each_buffer ]
  %has_more_buffers = icmp ult i64 %buffer, %buffer_count
  br i1 %has_more_buffers, label %each_buffer, label %done
each_buffer:
  %memory = getelementptr %Memory, ptr %memories, i64 %buffer
  call void @free_shadow(ptr %memory)
  %next_buffer = add i64 %buffer, 1
  br label %test
done:
  ret void
}

; The entry point, which farm/runtime calls. It runs a launch to its end or its first fault, and writes the fault back
; into %launch. %kernel is the coroutine that starts one thread. The caller has checked that every size of the grid and
; the block is at least 1.
define void @farm_sim_launch(ptr %launch, ptr %kernel) nounwind {
entry:
  %run = alloca %Run
  %run_end = getelementptr %Run, ptr null, i32 1
  %run_bytes = ptrtoint ptr %run_end to i64
  call void @llvm.memset.p0.i64(ptr %run, i8 0, i64 %run_bytes, i1 false)
  %given = load %Launch, ptr %launch
  store %Launch %given, ptr %run
  %buffer_count = extractvalue %Launch %given, 7
  %memories = alloca %Memory, i64 %buffer_count
  call void @map_memories(ptr %run, ptr %memories, i64 %buffer_count)
  %block = getelementptr %Launch, ptr %run, i32 0, i32 1
  %current = getelementptr %Launch, ptr %run, i32 0, i32 2
  %blocks = call i64 @volume(ptr %run)
  %count = call i64 @volume(ptr %block)
  %thread_end = getelementptr %Thread, ptr null, i32 1
  %thread_bytes = ptrtoint ptr %thread_end to i64
  %threads = call ptr @calloc(i64 %count, i64 %thread_bytes)
  %fault_field = getelementptr %Launch, ptr %launch, i32 0, i32 9
  %has_threads = icmp ne ptr %threads, null
  br i1 %has_threads, label %place, label %refuse
refuse:
  store i64 9, ptr %fault_field
  ret void
place:
  %number = phi i64 [ 0, %entry ], [ %placed, %place ]
  %thread = getelementptr %Thread, ptr %threads, i64 %number
  store ptr %run, ptr %thread
  %position = getelementptr %Thread, ptr %thread, i32 0, i32 1
  call void @locate(ptr %position, ptr %block, i64 %number)
  %number_field = getelementptr %Thread, ptr %thread, i32 0, i32 2
  store i64 %number, ptr %number_field
  %placed = add i64 %number, 1
  %are_placed = icmp eq i64 %placed, %count
  br i1 %are_placed, label %each_block, label %place
each_block:
  %block_number = phi i64 [ 0, %place ], [ %next, %each_block ]
  call void @locate(ptr %current, ptr %run, i64 %block_number)
  call void @run_block(ptr %run, ptr %threads, i64 %count, ptr %kernel)
  %next = add i64 %block_number, 1
  %is_last = icmp eq i64 %next, %blocks
  %has_faulted = call i1 @has_faulted(ptr %run)
  %is_over = or i1 %is_last, %has_faulted
  br i1 %is_over, label %done, label %each_block
done:
  call void @clean_up(ptr %run, ptr %memories, i64 %buffer_count, ptr %threads, i64 %count)
  call void @free(ptr %threads)
  %found_field = getelementptr %Launch, ptr %run, i32 0, i32 9
  %found = load %Fault, ptr %found_field
  store %Fault %found, ptr %fault_field
  ret void
}
