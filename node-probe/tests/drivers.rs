//! What the drivers' files may hold that the lab's nodes do not show.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use gres_mapper::Gpu;
use node_probe::Probe;
use tempfile::TempDir;

fn machine(files: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        text.strip_prefix("-> ")
            .map_or_else(|| fs::write(&path, text), |target| symlink(target, &path))
            .unwrap();
    }
    root
}

fn gpus(root: &TempDir) -> Vec<Gpu> {
    Probe::below(root.path()).gpus().unwrap()
}

#[test]
fn a_machine_without_a_driver_has_no_gpus() {
    assert_eq!(gpus(&machine(&[])), []);
}

#[test]
fn an_excluded_gpu_is_skipped_and_a_uuid_is_optional() {
    let root = machine(&[
        (
            "proc/driver/nvidia/gpus/a/information",
            "Bus Location: 0019:01:00.0\nDevice Minor: 0\nGPU UUID: GPU-????????-????-????-????-????????????",
        ),
        (
            "proc/driver/nvidia/gpus/b/information",
            "Bus Location: 0009:01:00.0\nDevice Minor: 1",
        ),
        (
            "proc/driver/nvidia/gpus/c/information",
            "Bus Location: 0001:01:00.0\nGPU Excluded:\t Yes",
        ),
    ]);
    assert_eq!(
        gpus(&root)
            .iter()
            .map(|gpu| (gpu.minor.0, gpu.uuid.is_some()))
            .collect::<Vec<_>>(),
        [(1, false), (0, false)]
    );
}

#[test]
fn partitions_of_one_amd_device_are_told_apart_by_render_minor_in_node_order() {
    let partition = |minor: u32| {
        format!("simd_count 152\nlocation_id 1280\ndomain 0\ndrm_render_minor {minor}\n")
    };
    let root = machine(&[
        (
            "sys/class/kfd/kfd/topology/nodes/0/properties",
            "simd_count 0\n",
        ),
        (
            "sys/class/kfd/kfd/topology/nodes/10/properties",
            &partition(128),
        ),
        (
            "sys/class/kfd/kfd/topology/nodes/9/properties",
            &partition(129),
        ),
    ]);
    let found: Vec<_> = gpus(&root)
        .iter()
        .map(|gpu| format!("{} {}", gpu.file(), gpu.pci))
        .collect();
    assert_eq!(
        found,
        [
            "/dev/dri/renderD129 0000:05:00.0",
            "/dev/dri/renderD128 0000:05:00.0"
        ]
    );
}

#[test]
fn an_integrated_intel_gpu_stands_last() {
    let root = machine(&[
        ("sys/0000:00:02.0/vendor", "0x8086"),
        ("sys/0000:18:00.0/vendor", "0x8086"),
        (
            "sys/class/drm/renderD128/device",
            "-> ../../../0000:00:02.0",
        ),
        (
            "sys/class/drm/renderD129/device",
            "-> ../../../0000:18:00.0",
        ),
    ]);
    assert_eq!(
        gpus(&root)
            .iter()
            .map(|gpu| gpu.minor.0)
            .collect::<Vec<_>>(),
        [129, 128]
    );
}

#[test]
fn autodetect_without_a_library_orders_by_the_method() {
    for (method, expected) in [("nvml", [1, 0]), ("full", [1, 0]), ("nvidia", [0, 1])] {
        let root = machine(&[
            (
                "proc/driver/nvidia/gpus/a/information",
                "Bus Location: 0000:07:00.0\nDevice Minor: 1",
            ),
            (
                "proc/driver/nvidia/gpus/b/information",
                "Bus Location: 0000:0f:00.0\nDevice Minor: 0",
            ),
            ("etc/slurm/slurm.conf", "NodeName=n1 Gres=gpu:2"),
            ("etc/slurm/gres.conf", &format!("AutoDetect={method}")),
        ]);
        let probe = Probe::below(root.path());
        let files = probe
            .slurm_files(&probe.slurm_conf(None).unwrap(), None, "n1", &gpus(&root))
            .unwrap();
        let node = probe.configured(gpus(&root), &files);
        assert_eq!(
            node.gres
                .iter()
                .map(|gres| node.gpu_of(gres).unwrap().minor.0)
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn gres_conf_may_name_a_device_through_a_link() {
    let root = machine(&[
        ("dev/dri/renderD130", ""),
        ("dev/dri/by-path/pci-render", "-> ../renderD130"),
    ]);
    let file = Probe::below(root.path()).device_file("/dev/dri/by-path/pci-render");
    assert_eq!(file.unwrap().to_string(), "/dev/dri/renderD130");
}

/// Four NVIDIA GPUs with these minors, in PCI order. An empty file stands for a sick GPU.
fn nvidia(minors: [Option<u32>; 4]) -> TempDir {
    let mut files = Vec::new();
    for (at, minor) in minors.into_iter().enumerate() {
        let text = minor
            .map(|minor| format!("Model: A\nBus Location: 0000:0{at}:00.0\nDevice Minor: {minor}"));
        files.push((
            format!("proc/driver/nvidia/gpus/0000:0{at}:00.0/information"),
            text.unwrap_or_default(),
        ));
        files.push((format!("dev/nvidia{at}"), String::new()));
    }
    machine(
        &files
            .iter()
            .map(|(path, text)| (path.as_str(), text.as_str()))
            .collect::<Vec<_>>(),
    )
}

#[test]
fn only_the_gpus_in_reach_are_read_and_a_sick_one_matters_only_there() {
    let read = |minors, wanted: &str| {
        let gpus =
            Probe::below(nvidia(minors).path()).gpus_in_reach(|file| file.to_string() == wanted)?;
        assert_eq!(
            gpus.iter().map(|gpu| gpu.pci.bus()).collect::<Vec<_>>(),
            [0, 1, 2, 3]
        );
        let with_model = gpus.iter().filter(|gpu| !gpu.model.is_empty());
        Ok::<_, gres_mapper::Error>(with_model.map(|gpu| gpu.minor.0).collect::<Vec<_>>())
    };
    assert_eq!(
        read([Some(0), Some(1), Some(2), Some(3)], "/dev/nvidia2"),
        Ok(vec![2])
    );
    assert_eq!(
        read([None, Some(2), Some(1), Some(0)], "/dev/nvidia2"),
        Ok(vec![2, 1])
    );
    assert!(
        read([None, Some(2), Some(1), Some(0)], "/dev/nvidia3")
            .unwrap_err()
            .to_string()
            .contains("0000:00:00.0")
    );
}

#[test]
fn a_mig_capability_file_need_only_be_readable() {
    let root = machine(&[("dev/nvidia-caps/nvidia-cap12", "")]);
    fs::set_permissions(
        root.path().join("dev/nvidia-caps/nvidia-cap12"),
        fs::Permissions::from_mode(0o444),
    )
    .unwrap();
    assert!(Probe::below(root.path()).may_open("/dev/nvidia-caps/nvidia-cap12".parse().unwrap()));
}

#[test]
fn control_devices_and_strangers_beside_a_gpu_are_no_part_of_it() {
    let root = machine(&[("dev/nvidia-caps/nvidia-cap1", "")]);
    let path = |(major, minor)| {
        Probe::below(root.path())
            .device_with_number(major, minor)
            .map(|file| file.to_string())
    };
    assert_eq!(
        [(195, 3), (226, 128)].map(path).map(Option::unwrap),
        ["/dev/nvidia3", "/dev/dri/renderD128"]
    );
    assert_eq!(
        [(195, 254), (195, 255), (226, 0), (511, 1)].map(path),
        [None, None, None, None]
    );
}

#[test]
fn a_partition_has_its_cards_address_and_domain_but_a_virtual_function_its_own() {
    let kfd = |location: u32, minor: u32| {
        format!("simd_count 152\nlocation_id {location}\ndrm_render_minor {minor}\n")
    };
    let root = machine(&[
        (
            "sys/class/kfd/kfd/topology/nodes/1/properties",
            &kfd(1283, 131),
        ),
        (
            "sys/class/kfd/kfd/topology/nodes/2/properties",
            &kfd(1537, 136),
        ),
        ("sys/bus/pci/devices/0000:05:00.0/numa_node", "1"),
        ("sys/bus/pci/devices/0000:06:00.1/numa_node", "0"),
    ]);
    let mut node = gres_mapper::Node::with_gpus(gpus(&root));
    Probe::below(root.path()).add_topology(&mut node);
    let found: Vec<_> = node
        .gpus
        .iter()
        .map(|gpu| (gpu.pci.to_string(), gpu.locality.numa))
        .collect();
    assert_eq!(
        found,
        [
            ("0000:05:00.0".into(), Some(1)),
            ("0000:06:00.1".into(), Some(0))
        ]
    );
}

#[test]
fn env_uuid_takes_effect_with_each_method_that_detects_nvidias_gpus() {
    let uuid = "GPU-cd613e30-d8f1-6adf-91b7-584a2265b1f5";
    for (method, expected) in [
        ("nvml", true),
        ("nvidia", true),
        ("full", true),
        ("off", false),
    ] {
        let root = machine(&[
            (
                "proc/driver/nvidia/gpus/a/information",
                &format!("Bus Location: 0:7:0.0\nDevice Minor: 0\nGPU UUID: {uuid}"),
            ),
            ("etc/slurm/slurm.conf", "NodeName=n1 Gres=gpu:1"),
            (
                "etc/slurm/gres.conf",
                &format!("AutoDetect={method}\nName=gpu File=/dev/nvidia0 Flags=env_uuid"),
            ),
        ]);
        let probe = Probe::below(root.path());
        let files = probe
            .slurm_files(&probe.slurm_conf(None).unwrap(), None, "n1", &gpus(&root))
            .unwrap();
        assert_eq!(
            probe.configured(gpus(&root), &files).gres[0].uuid.is_some(),
            expected,
            "{method}"
        );
    }
}

#[test]
fn iwarp_and_efa_cards_are_marked_and_cards_stand_in_pci_order() {
    let mut files = Vec::new();
    for (card, bus, kind) in [
        ("irdma0", 3, "4: RNIC"),
        ("irdma1", 2, "1: CA"),
        ("rdmap1s0", 1, "7: unspecified"),
    ] {
        files.push((
            format!("sys/class/infiniband/{card}/node_type"),
            kind.to_owned(),
        ));
        files.push((
            format!("sys/class/infiniband/{card}/device"),
            format!("-> ../0000:0{bus}:00.0"),
        ));
        files.push((
            format!("sys/class/infiniband/{card}/ports/1/state"),
            "4: ACTIVE".to_owned(),
        ));
    }
    let root = machine(
        &files
            .iter()
            .map(|(path, text)| (path.as_str(), text.as_str()))
            .collect::<Vec<_>>(),
    );
    let ports = Probe::below(root.path()).ports();
    let found: Vec<_> = ports
        .iter()
        .map(|port| (port.card.as_str(), port.foreign_transport))
        .collect();
    assert_eq!(
        found,
        [("rdmap1s0", true), ("irdma1", false), ("irdma0", true)]
    );
}

#[test]
fn the_cpuset_of_either_cgroup_version_and_the_threads_of_its_cores() {
    let root = machine(&[
        ("sys/devices/system/cpu/online", "0-7"),
        (
            "sys/devices/system/cpu/cpu1/topology/thread_siblings_list",
            "1,5",
        ),
        (
            "sys/devices/system/cpu/cpu2/topology/thread_siblings_list",
            "2,6",
        ),
        ("sys/fs/cgroup/job/cpuset.cpus.effective", "1-2,5"),
        ("sys/fs/cgroup/cpuset/job/cpuset.effective_cpus", "3"),
    ]);
    let probe = Probe::below(root.path());
    for (cgroups, expected) in [
        ("0::/job/step/task", "1-2,5"),
        ("4:cpuset:/job\n0::/", "3"),
        ("0::/other", "0-7"),
    ] {
        assert_eq!(probe.cpuset(cgroups).to_string(), expected);
    }
    let cores = probe.threads_of(&"1-2,5".parse().unwrap());
    assert_eq!(cores, ["1,5", "2,6"].map(|core| core.parse().unwrap()));
}

#[test]
fn a_process_uses_the_intel_gpu_on_which_it_has_resident_memory() {
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("proc/7/fdinfo");
    std::fs::create_dir_all(&directory).unwrap();
    for (file, address, resident) in [
        ("3", "0000:18:00.0", "0"),
        ("4", "0000:42:00.0", "2048 KiB"),
    ] {
        let text = format!(
            "pos:\t0\ndrm-driver:\txe\ndrm-client-id:\t{file}\ndrm-pdev:\t{address}\ndrm-total-vram0:\t4096 KiB\ndrm-resident-vram0:\t{resident}\n"
        );
        std::fs::write(directory.join(file), text).unwrap();
    }
    let uses = |address: &str| {
        let gpu = gres_mapper::Gpu::new(
            gres_mapper::Vendor::Intel,
            gres_mapper::DeviceMinor(128),
            address.parse().unwrap(),
        );
        Probe::below(root.path()).uses_gpu(7, &gpu)
    };
    assert_eq!(
        ["0000:18:00.0", "0000:42:00.0", "0000:6c:00.0"].map(uses),
        [Some(false), Some(true), Some(false)]
    );
}
