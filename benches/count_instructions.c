/* A plugin for qemu 10 that counts the instructions of an ARM program, and those among them that compute on vectors.
 * It prints both numbers to standard error when the program ends. qemu's packages have no header for plugins. */

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

size_t qemu_plugin_tb_n_insns(const void *block);
void *qemu_plugin_tb_get_insn(const void *block, size_t index);
size_t qemu_plugin_insn_data(const void *instruction, void *out, size_t length);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*run)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*translated)(uint64_t, void *));
void qemu_plugin_register_atexit_cb(uint64_t id, void (*ended)(uint64_t, void *), void *data);

int qemu_plugin_version = 4;
static _Atomic uint64_t all, vector;

static void run(unsigned cpu, void *counts) {
    all += (uintptr_t)counts >> 16;
    vector += (uintptr_t)counts & 0xffff;
}

static void translated(uint64_t id, void *block) {
    uintptr_t length = qemu_plugin_tb_n_insns(block), vectors = 0;
    for (size_t index = 0; index < length; index++) {
        uint32_t code = 0;
        qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, index), &code, sizeof code);
        /* These bits select the group of Advanced SIMD data processing. */
        vectors += (code & 0x9e000000) == 0x0e000000;
    }
    qemu_plugin_register_vcpu_tb_exec_cb(block, run, 0, (void *)(length << 16 | vectors));
}

static void ended(uint64_t id, void *data) { fprintf(stderr, "%lu %lu\n", all, vector); }

int qemu_plugin_install(uint64_t id, const void *info, int count, char **arguments) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    qemu_plugin_register_atexit_cb(id, ended, NULL);
    return 0;
}
