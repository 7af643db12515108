; Finds data races, and reads of unwritten shared memory, with shadow memory that records who last accessed each
; address.
;
; An access is recorded as a 64-bit stamp:
;   bits 0 to 9   the thread's number in its block
;   bit 10        other threads made the same kind of access, with no barrier between
;   bit 11        those threads were in several warps
;   bit 63        the access is an asynchronous write that has not landed, and every other access races with it
;   the rest      the logical clock, which counts in steps of 4096
; A cell has room for only one stamp of each kind. The flags keep that one from hiding the accesses of other threads,
; whichever of them happened to run first. A stamp of 0 means that there has been no such access.
;
; Only barriers order accesses. Fences and atomics do not, so a plain access that a lock or a flag protects is reported.
; Very large launches are tracked only in part: see @new_page.

; A Cell holds the stamps of the latest write, read and atomic on a few adjacent bytes.
%Cell = type [3 x i64]
; A Page shadows 4 KiB. Each of its cells covers 2^n bytes, where n is the first field. A narrower access splits the
; cells.
%Page = type { i64, [0 x %Cell] }

declare ptr @calloc(i64, i64)
declare void @free(ptr)

; Checks and records an access in every cell that it covers.
define internal void @track(ptr %thread, ptr %memory, i64 %offset, i64 %bytes, i64 %kind) nounwind alwaysinline {
entry:
  %run = load ptr, ptr %thread
  %end = add i64 %offset, %bytes
  ; Cells must be the largest power of two, up to 16 bytes, that divides both the offset and the size, or smaller.
  %either = or i64 %offset, %bytes
  %at_most_16 = or i64 %either, 16
  %needed = call i64 @llvm.cttz.i64(i64 %at_most_16, i1 true)
  br label %each
each:
  %position = phi i64 [ %offset, %entry ], [ %next, %touch ]
  %page_number = lshr i64 %position, 12
  %page = call ptr @page_of(ptr %run, ptr %memory, i64 %page_number, i64 %needed)
  %is_untracked = icmp eq ptr %page, null
  br i1 %is_untracked, label %done, label %touch
touch:
  %shift = load i64, ptr %page
  %within = and i64 %position, 4095
  %index = lshr i64 %within, %shift
  %cell = getelementptr %Page, ptr %page, i32 0, i32 1, i64 %index
  call void @touch(ptr %thread, ptr %memory, ptr %cell, i64 %offset, i64 %bytes, i64 %kind)
  %step = shl i64 1, %shift
  %next = add i64 %position, %step
  %has_more = icmp ult i64 %next, %end
  br i1 %has_more, label %each, label %done
done:
  ret void
}

; Checks one access against one cell's stamps, and then stamps the cell. accesses.ll lists the kinds of access,
; and records.ll the kinds of fault.
define internal void @touch(ptr %thread, ptr %memory, ptr %cell, i64 %offset, i64 %bytes, i64 %kind) nounwind alwaysinline {
entry:
  %own = call i64 @stamp_of(ptr %thread)
  %lands = icmp eq i64 %kind, 7
  br i1 %lands, label %land, label %check
land:
  store i64 %own, ptr %cell
  ret void
check:
  %run = load ptr, ptr %thread
  %shared = getelementptr %Run, ptr %run, i32 0, i32 5
  %is_shared = icmp eq ptr %memory, %shared
  %started_field = getelementptr %Run, ptr %run, i32 0, i32 2
  %started = load i64, ptr %started_field
  ; Each block has shared memory of its own, so what earlier blocks did there does not count.
  %oldest = select i1 %is_shared, i64 %started, i64 1
  %stamps = load %Cell, ptr %cell
  %write = extractvalue %Cell %stamps, 0
  %read = extractvalue %Cell %stamps, 1
  %atomic = extractvalue %Cell %stamps, 2
  %is_plain_write = icmp eq i64 %kind, 1
  %takes_off = icmp eq i64 %kind, 6
  %is_new_write = or i1 %is_plain_write, %takes_off
  %is_repeat = icmp eq i64 %kind, 4
  %is_write = or i1 %is_new_write, %is_repeat
  %is_atomic = icmp eq i64 %kind, 2
  %is_cached = icmp eq i64 %kind, 3
  %modifies = or i1 %is_write, %is_atomic
  %is_plain = xor i1 %is_atomic, true
  %write_is_concurrent = call i1 @is_concurrent(ptr %thread, i64 %write, i64 %oldest)
  %read_is_concurrent = call i1 @is_concurrent(ptr %thread, i64 %read, i64 %oldest)
  %atomic_is_concurrent = call i1 @is_concurrent(ptr %thread, i64 %atomic, i64 %oldest)
  %is_in_flight = icmp slt i64 %write, 0
  %landed_write_races = select i1 %is_repeat, i1 false, i1 %write_is_concurrent
  %write_races = or i1 %is_in_flight, %landed_write_races
  %read_races = and i1 %read_is_concurrent, %modifies
  %atomic_races = and i1 %atomic_is_concurrent, %is_plain
  %either_races = or i1 %read_races, %atomic_races
  %races = or i1 %write_races, %either_races
  br i1 %races, label %race, label %contents
race:
  %read_or_atomic = select i1 %read_races, i64 %read, i64 %atomic
  %rival = select i1 %write_races, i64 %write, i64 %read_or_atomic
  %rival_number = and i64 %rival, 1023
  %is_elsewhere = icmp ult i64 %rival, %started
  %rival_if_landed = select i1 %is_elsewhere, i64 -2, i64 %rival_number
  %rival_thread = select i1 %is_in_flight, i64 -3, i64 %rival_if_landed
  br label %fault
contents:
  %modified = call i64 @llvm.umax.i64(i64 %write, i64 %atomic)
  %is_modified = icmp uge i64 %modified, %oldest
  %is_stale = and i1 %is_modified, %is_cached
  br i1 %is_stale, label %fault, label %written
written:
  %has_value = or i1 %is_modified, %is_write
  %is_global = xor i1 %is_shared, true
  %is_sound = or i1 %has_value, %is_global
  br i1 %is_sound, label %stamp, label %fault
fault:
  %fault_kind = phi i64 [ 3, %race ], [ 5, %contents ], [ 4, %written ]
  %other = phi i64 [ %rival_thread, %race ], [ -1, %contents ], [ -1, %written ]
  %start = load i64, ptr %memory
  %address = add i64 %start, %offset
  call void @farm_sim_fault(ptr %thread, i64 %fault_kind, i64 %address, i64 %bytes, i64 %other)
  br label %stamp
stamp:
  %read_or_write = select i1 %is_write, i64 0, i64 1
  %column = select i1 %is_atomic, i64 2, i64 %read_or_write
  %slot = getelementptr i64, ptr %cell, i64 %column
  %old = load i64, ptr %slot
  %read_or_write_stays = select i1 %is_write, i1 %write_is_concurrent, i1 %read_is_concurrent
  %old_stays = select i1 %is_atomic, i1 %atomic_is_concurrent, i1 %read_or_write_stays
  %joined = call i64 @joined_by(ptr %thread, i64 %old)
  %new = select i1 %old_stays, i64 %joined, i64 %own
  %flight_bit = select i1 %takes_off, i64 -9223372036854775808, i64 0
  %marked = or i64 %new, %flight_bit
  store i64 %marked, ptr %slot
  ret void
}

define internal i64 @stamp_of(ptr %thread) nounwind alwaysinline {
  %run = load ptr, ptr %thread
  %clock_field = getelementptr %Run, ptr %run, i32 0, i32 1
  %clock = load i64, ptr %clock_field
  %number_field = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %number = load i64, ptr %number_field
  %stamp = or i64 %clock, %number
  ret i64 %stamp
}

; Sets the flags of another thread's stamp, so that it stands for this thread's access too.
define internal i64 @joined_by(ptr %thread, i64 %stamp) nounwind alwaysinline {
  %is_same_warp = call i1 @is_of_own_warp(ptr %thread, i64 %stamp)
  %flags = select i1 %is_same_warp, i64 1024, i64 3072
  %joined = or i64 %stamp, %flags
  ret i64 %joined
}

; Says whether all the threads behind a stamp are in this thread's warp.
define internal i1 @is_of_own_warp(ptr %thread, i64 %stamp) nounwind alwaysinline {
  %run = load ptr, ptr %thread
  %lanes_field = getelementptr %Launch, ptr %run, i32 0, i32 3
  %lanes = load i64, ptr %lanes_field
  %number_field = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %number = load i64, ptr %number_field
  ; Bit 11 is kept, so that a stamp of several warps belongs to none.
  %its_number = and i64 %stamp, 3071
  %difference = xor i64 %its_number, %number
  %is_own = icmp ult i64 %difference, %lanes
  ret i1 %is_own
}

; Says whether no barrier orders a stamped access before this thread's present one. Stamps before %oldest do not count.
define internal i1 @is_concurrent(ptr %thread, i64 %stamp, i64 %oldest) nounwind alwaysinline {
entry:
  %counts = icmp uge i64 %stamp, %oldest
  br i1 %counts, label %block, label %ordered
block:
  %run = load ptr, ptr %thread
  %started_field = getelementptr %Run, ptr %run, i32 0, i32 2
  %started = load i64, ptr %started_field
  %is_elsewhere = icmp ult i64 %stamp, %started
  br i1 %is_elsewhere, label %concurrent, label %barrier
barrier:
  %barrier_field = getelementptr %Run, ptr %run, i32 0, i32 3
  %barrier_passed = load i64, ptr %barrier_field
  %is_before_barrier = icmp ult i64 %stamp, %barrier_passed
  %number_field = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %number = load i64, ptr %number_field
  %who = and i64 %stamp, 4095
  %is_own = icmp eq i64 %who, %number
  %is_settled = or i1 %is_before_barrier, %is_own
  br i1 %is_settled, label %ordered, label %warp
warp:
  %warp_field = getelementptr %Thread, ptr %thread, i32 0, i32 8
  %warp_barrier_passed = load i64, ptr %warp_field
  %is_before_warp_barrier = icmp ult i64 %stamp, %warp_barrier_passed
  %is_same_warp = call i1 @is_of_own_warp(ptr %thread, i64 %stamp)
  %is_synchronized = and i1 %is_before_warp_barrier, %is_same_warp
  br i1 %is_synchronized, label %ordered, label %extension
extension:
  %is_acquired = call i1 @is_acquired(ptr %thread, i64 %stamp)
  br i1 %is_acquired, label %ordered, label %concurrent
ordered:
  ret i1 false
concurrent:
  ret i1 true
}

; Returns a page's shadow, with cells of at most 2^%needed bytes, or null if there is no room for it.
define internal ptr @page_of(ptr %run, ptr %memory, i64 %number, i64 %needed) nounwind alwaysinline {
entry:
  %pages_field = getelementptr %Memory, ptr %memory, i32 0, i32 3
  %pages = load ptr, ptr %pages_field
  %has_pages = icmp ne ptr %pages, null
  br i1 %has_pages, label %look, label %make
look:
  %slot = getelementptr ptr, ptr %pages, i64 %number
  %page = load ptr, ptr %slot
  %exists = icmp ne ptr %page, null
  br i1 %exists, label %measure, label %make
measure:
  %shift = load i64, ptr %page
  %is_fine = icmp ule i64 %shift, %needed
  br i1 %is_fine, label %found, label %make
found:
  ret ptr %page
make:
  %made = call ptr @new_page(ptr %run, ptr %memory, i64 %number, i64 %needed)
  ret ptr %made
}

define internal i64 @page_count(ptr %memory) nounwind {
  %size_field = getelementptr %Memory, ptr %memory, i32 0, i32 1
  %size = load i64, ptr %size_field
  %whole = lshr i64 %size, 12
  %count = add i64 %whole, 1
  ret i64 %count
}

; Makes a page's shadow, or splits the cells of the one that it has. After 2 GiB of shadow, which is 350 MB of
; 4-byte accesses, a launch no longer tracks the accesses to global memory that would need either.
define internal ptr @new_page(ptr %run, ptr %memory, i64 %number, i64 %shift) nounwind noinline {
entry:
  %used_field = getelementptr %Run, ptr %run, i32 0, i32 4
  %used = load i64, ptr %used_field
  %has_room = icmp ult i64 %used, 2147483648
  %shared = getelementptr %Run, ptr %run, i32 0, i32 5
  %is_shared = icmp eq ptr %memory, %shared
  %may_grow = or i1 %has_room, %is_shared
  br i1 %may_grow, label %table, label %none
table:
  %pages_field = getelementptr %Memory, ptr %memory, i32 0, i32 3
  %old_pages = load ptr, ptr %pages_field
  %has_pages = icmp ne ptr %old_pages, null
  br i1 %has_pages, label %allocate, label %new_table
new_table:
  %page_count = call i64 @page_count(ptr %memory)
  %new_pages = call ptr @calloc(i64 %page_count, i64 8)
  store ptr %new_pages, ptr %pages_field
  %has_table = icmp ne ptr %new_pages, null
  br i1 %has_table, label %allocate, label %none
allocate:
  %pages = phi ptr [ %old_pages, %table ], [ %new_pages, %new_table ]
  %cells = lshr i64 4096, %shift
  %end = getelementptr %Page, ptr null, i32 0, i32 1, i64 %cells
  %bytes = ptrtoint ptr %end to i64
  %page = call ptr @calloc(i64 %bytes, i64 1)
  %has_page = icmp ne ptr %page, null
  br i1 %has_page, label %install, label %none
install:
  %now_used = add i64 %used, %bytes
  store i64 %now_used, ptr %used_field
  store i64 %shift, ptr %page
  %slot = getelementptr ptr, ptr %pages, i64 %number
  %old = load ptr, ptr %slot
  store ptr %page, ptr %slot
  %is_first = icmp eq ptr %old, null
  br i1 %is_first, label %done, label %split
split:
  %index = phi i64 [ 0, %install ], [ %next, %split ]
  %old_shift = load i64, ptr %old
  %finer = sub i64 %old_shift, %shift
  %old_index = lshr i64 %index, %finer
  %from = getelementptr %Page, ptr %old, i32 0, i32 1, i64 %old_index
  %to = getelementptr %Page, ptr %page, i32 0, i32 1, i64 %index
  %stamps = load %Cell, ptr %from
  store %Cell %stamps, ptr %to
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %cells
  br i1 %has_more, label %split, label %done
done:
  call void @free(ptr %old)
  ret ptr %page
none:
  ret ptr null
}

define internal void @free_shadow(ptr %memory) nounwind noinline {
entry:
  %pages_field = getelementptr %Memory, ptr %memory, i32 0, i32 3
  %pages = load ptr, ptr %pages_field
  %count = call i64 @page_count(ptr %memory)
  %has_pages = icmp ne ptr %pages, null
  br i1 %has_pages, label %each, label %done
each:
  %number = phi i64 [ 0, %entry ], [ %next, %each ]
  %slot = getelementptr ptr, ptr %pages, i64 %number
  %page = load ptr, ptr %slot
  call void @free(ptr %page)
  %next = add i64 %number, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %each, label %done
done:
  call void @free(ptr %pages)
  ret void
}
