// The calls that make, change and destroy executable graphs. launches.cpp has their launch.
#include "shim/runtime/graph_program.h"
#include "shim/runtime/guard.h"

namespace forefetch::runtime {
namespace {

CUresult WithProgram(CUgraphExec executable, DriverCall call, auto body) {
  Process* process = Process::Get();
  if (process == nullptr) return call();
  return Guarded([&] {
    const std::shared_ptr<GraphProgram> program = process->graphs().Find(executable);
    return program ? body(*program) : call();
  });
}

}  // namespace

CUresult InstantiateGraph(CUgraphExec* executable, CUgraph graph, std::uint64_t flags,
                          DriverCall call) noexcept {
  Process* process = Process::Get();
  if (process == nullptr || process->engine() == EngineKind::kNone || executable == nullptr ||
      graph == nullptr) {
    return call();
  }
  return Guarded([&] {
    auto program = std::make_shared<GraphProgram>(*process);
    const CUresult result = program->Instantiate(graph, flags, call);
    if (result == CUDA_SUCCESS) process->graphs().Add(*executable, std::move(program));
    return result;
  });
}

CUresult UploadGraph(CUgraphExec executable, DriverCall call) noexcept {
  return WithProgram(executable, call, [&](GraphProgram& program) { return program.Upload(call); });
}

CUresult UpdateGraph(CUgraphExec executable, CUgraphNode child, CUgraph graph, DriverCall call,
                     WithdrawRefusal withdraw_refusal) noexcept {
  return WithProgram(executable, call, [&](GraphProgram& program) {
    return program.Update(child, graph, call, withdraw_refusal);
  });
}

CUresult ChangeNode(CUgraphExec executable, CUgraphNode node, const graphs::Parameters& parameters,
                    DriverCall call) noexcept {
  return WithProgram(executable, call,
                     [&](GraphProgram& program) { return program.Change(node, parameters, call); });
}

CUresult EnableNode(CUgraphExec executable, CUgraphNode node, bool enabled,
                    DriverCall call) noexcept {
  return WithProgram(executable, call,
                     [&](GraphProgram& program) { return program.Enable(node, enabled, call); });
}

CUresult DestroyGraph(CUgraphExec executable, DriverCall call) noexcept {
  Process* process = Process::Get();
  if (process == nullptr) return call();
  return Guarded([&] {
    // Taken beforehand, since the driver may at once give the same handle to another thread.
    const std::shared_ptr<GraphProgram> program = process->graphs().Take(executable);
    if (!program || program->AwaitPieces()) return call();
    FOREFETCH_WARN_ONCE("a graph was destroyed long before its launch ended, so it is never freed");
    return CUDA_SUCCESS;
  });
}

void NoteBodies(CUgraph graph, CUgraphNode node, std::span<const CUgraph> bodies) noexcept {
  Process* process = Process::Get();
  if (process == nullptr || process->engine() == EngineKind::kNone) return;
  Attempt(
      [&] { process->leases().KeepWithGraph(process->graphs().AddBodies(node, bodies), graph); });
}

}  // namespace forefetch::runtime
