import type { Workflow } from '../../api/v1alpha1/graph.ts';
import type { LanguageModel } from '../../llm/language-model.ts';
import type { Message } from '../../llm/messages.ts';
import type { RetryingModelClient } from '../../llm/retry.ts';
import { type Agent, createPlainAgent, runAgent } from '../agent-loop.ts';
import { buildNodeMessages, type GraphNode, type NodeOutput, runNodes, sortTopologically } from './dag.ts';

export interface WorkflowQuery {
  /** The earlier turns, and the user's message last. */
  conversation: Message[];
  /** The client's system prompt, which is appended to that of every agent. */
  system?: string;
  /** Appended to the system prompt of the exit node only. */
  instructions?: string;
}

export type NodeExecutor = (model: string, messages: Message[], isExit: boolean) => Promise<string>;

export class WorkflowRunner {
  readonly #workflow: Workflow;
  readonly #nodes: GraphNode[];

  constructor(workflow: Workflow) {
    this.#workflow = workflow;
    this.#nodes = sortTopologically(workflow, workflow.agents);
  }

  async run({ conversation, system, instructions }: WorkflowQuery, executeNode: NodeExecutor): Promise<string> {
    const outputs = await runNodes<NodeOutput>(this.#nodes, this.#workflow, async ({ agent: name }, inputs, isExit) => {
      const agent = this.#workflow.agents.find((candidate) => candidate.name === name)!;
      const prompt = [agent.system, system, isExit && instructions].filter(Boolean).join('\n\n');
      return {
        agent: name,
        text: await executeNode(
          agent.model ?? this.#workflow.model,
          buildNodeMessages(prompt, conversation, inputs),
          isExit,
        ),
      };
    });
    return outputs.at(-1)!.text;
  }
}

/** Runs one row through `workflow`. Only the exit's output is validated, and all nodes share the row's retries. */
export function runWorkflow(
  workflow: Workflow,
  languageModels: Map<string, LanguageModel>,
  exit: Agent & { instructions?: string },
  messages: Message[],
  client: RetryingModelClient,
): Promise<string> {
  const system = messages.find(({ role }) => role === 'system')?.content as string | undefined;
  const query = { conversation: messages.slice(-1), system, instructions: exit.instructions };
  return new WorkflowRunner(workflow).run(query, (model, nodeMessages, isExit) => {
    const languageModel = languageModels.get(model)!;
    return runAgent(
      isExit ? { ...exit, model, languageModel: languageModel } : createPlainAgent(model, languageModel),
      nodeMessages,
      client,
    );
  });
}
