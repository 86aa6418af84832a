import type { RunState } from '../../api/internal/run.ts';
import type { Usage } from '../../api/v1alpha1/status.ts';
import { GroupCommit } from '../../common/group-commit.ts';
import type { PipelineResult } from '../../engine/pipeline/pipeline.ts';
import type { RunStrategy, StrategyHost } from '../../engine/run.ts';
import { keys } from '../../store/keys.ts';
import { ignoreDamage, readRecord, writeRecord } from '../../store/record.ts';
import { createEmptyCheckpoint, EngineGraphExecutor, type OptimizerCheckpoint } from './graph-executor.ts';
import { optimizeGraph } from './optimize.ts';
import { prepareOptimization } from './plan.ts';

/** Searches for a faster WorkflowGraph. */
export class GraphOptimizationStrategy implements RunStrategy {
  #executor: EngineGraphExecutor | undefined;
  #projected: Usage | undefined;

  async execute(host: StrategyHost): Promise<PipelineResult> {
    const { spec, store, tables, context } = host;
    const key = keys.run(spec.job, spec.id, 'lab');
    const checkpoint = (await ignoreDamage(readRecord<OptimizerCheckpoint>(store, key))) ?? createEmptyCheckpoint();
    const prepared = await prepareOptimization(spec, host.getControls(), tables);
    const projected = (this.#projected = prepared.usage);

    const commits = new GroupCommit(() => context.writer.persist(() => writeRecord(store, key, checkpoint)), 0);
    const executor = (this.#executor = new EngineGraphExecutor(
      {
        spec,
        context: context,
        checkpoint: checkpoint,
        getControls: () => host.getControls(),
        saveCheckpoint: () => commits.requestFlush(),
      },
      prepared,
    ));
    const { embedAgents } = await import('./embeddings.ts');
    const [embeddings] = await Promise.all([embedAgents(spec.graph!.agents), executor.open()]);

    const optimization = await optimizeGraph(prepared.plan, embeddings, executor);
    executor.setStage('Done');
    const { outcome: reason, message } = optimization;
    return { steps: {}, outputs: {}, failures: [], succeeded: true, reason, message, optimization, projected };
  }

  extendState({ progress, stall }: RunState): RunState {
    const { counts, stage = 'Prepare' } = this.#executor ?? {};
    return { progress: { ...progress, ...counts, secondsLeft: undefined, stage, projected: this.#projected }, stall };
  }
}
