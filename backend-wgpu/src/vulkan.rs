//! What wgpu cannot say of a device, so that Vulkan is asked directly. Elsewhere it stays unknown.

/// The largest device-local heap's size, and what this process may still take of it.
#[cfg(any(windows, target_os = "linux"))]
#[expect(unsafe_code)]
pub(crate) fn total_and_free(adapter: &wgpu::Adapter) -> (Option<u64>, Option<u64>) {
    use ash::vk;

    // SAFETY: the handles are only queried, while `adapter` keeps them alive.
    let Some(vulkan) = (unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }) else { return (None, None) };
    if vulkan.shared_instance().instance_api_version() < vk::API_VERSION_1_1 {
        return (None, None);
    }
    let has_budget = vulkan.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        properties = properties.push_next(&mut budget);
    }
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: Vulkan 1.1 has this query, and the extension's structure is chained only where it is supported.
    unsafe { instance.get_physical_device_memory_properties2(vulkan.raw_physical_device(), &mut properties) };

    let memory = properties.memory_properties;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let Some((index, heap)) = local.max_by_key(|(_, heap)| heap.size) else { return (None, None) };
    (Some(heap.size), has_budget.then(|| budget.heap_budget[index].saturating_sub(budget.heap_usage[index])))
}

#[cfg(not(any(windows, target_os = "linux")))]
pub(crate) fn total_and_free(_: &wgpu::Adapter) -> (Option<u64>, Option<u64>) {
    (None, None)
}

/// Whether the driver has packed dot products. Where it has none, wgpu imitates them, which is slower than floats.
#[cfg(any(windows, target_os = "linux"))]
#[expect(unsafe_code)]
pub(crate) fn has_packed_dot(adapter: &wgpu::Adapter) -> bool {
    // SAFETY: the handle is only queried, while `adapter` keeps it alive.
    let vulkan = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() };
    vulkan.is_some_and(|vulkan| {
        vulkan.physical_device_capabilities().supports_extension(ash::khr::shader_integer_dot_product::NAME)
    })
}

#[cfg(not(any(windows, target_os = "linux")))]
pub(crate) fn has_packed_dot(_: &wgpu::Adapter) -> bool {
    false
}
