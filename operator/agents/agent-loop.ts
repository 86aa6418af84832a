import { ApwaError } from '../api/errors.ts';
import type { TranscriptEntry } from '../api/internal/sandbox.ts';
import type { JsonSchema } from '../common/json.ts';
import { MAX_DETAIL_LENGTH } from '../llm/errors.ts';
import type { LanguageModel } from '../llm/language-model.ts';
import type { Completion, Message, ToolCall, ToolDefinition } from '../llm/messages.ts';
import { stripReasoning } from '../llm/reasoning.ts';
import type { RetryingModelClient } from '../llm/retry.ts';
import { ContextWindow, createPromptTooLongError } from './context-window.ts';
import { type CacheMarks, markConversation, type TurnStatistics } from './conversation-cache.ts';
import { OutputValidator, type ValidationFailure } from './output-validator.ts';

/** A rejected response, and the `feedback` that the next request gives on it. */
interface Correction {
  text: string;
  providerFields?: Completion['providerFields'];
  feedback: string;
}

/** What the tool loop does with a response. `text` is the content of the assistant message in later requests. */
export type TurnAction<Output> =
  | { kind: 'finish'; output: Output }
  | ({ kind: 'correct' } & Correction)
  | {
      kind: 'callTools';
      text: string;
      providerFields?: Completion['providerFields'];
      toolCalls: ToolCall[];
      /** Appended to the last tool result. */
      resultSuffix?: string;
    };

/** What differs between a subtask's agent and the planner: how requests are sent, and when the loop ends. */
interface ToolLoopPolicy<Output> {
  /** A turn is an assistant message and the replies to it. `correction`, if set, follows `turns`. */
  requestTurn(turns: Message[][], correction: Message[] | undefined): Promise<TurnAction<Output>>;
  callTool(toolCall: ToolCall['function']): Promise<string>;
}

function buildCorrectionMessages({ text, providerFields, feedback }: Correction): Message[] {
  return [
    { role: 'assistant', ...providerFields, content: text },
    { role: 'user', content: feedback },
  ];
}

/**
 * Alternates model requests and tool calls until `policy` finishes. Of consecutive corrections, only the latest is sent.
 * The planner's cache keys hash these messages, so the order of their properties must not change.
 */
export async function runToolLoop<Output>(
  policy: ToolLoopPolicy<Output>,
  initialCorrection?: Correction,
): Promise<Output> {
  const turns: Message[][] = [];
  let correction = initialCorrection && buildCorrectionMessages(initialCorrection);
  for (;;) {
    const action = await policy.requestTurn(turns, correction);
    if (action.kind === 'finish') return action.output;
    if (action.kind === 'correct') {
      correction = buildCorrectionMessages(action);
      continue;
    }
    if (correction) turns.push(correction);
    correction = undefined;
    const { text, providerFields, toolCalls, resultSuffix = '' } = action;
    const turn: Message[] = [{ role: 'assistant', content: text || null, ...providerFields, tool_calls: toolCalls }];
    for (const [index, { id, function: toolCall }] of toolCalls.entries()) {
      const result = await policy.callTool(toolCall);
      const content = index === toolCalls.length - 1 ? result + resultSuffix : result;
      turn.push({ role: 'tool', tool_call_id: id, content });
    }
    turns.push(turn);
  }
}

export interface Agent {
  model: string;
  languageModel: LanguageModel;
  schema?: JsonSchema;
  maxOutputTokens?: number;
  extractOutput(text: string): string;
  validateOutput(text: string): ValidationFailure | undefined;
  toolRegistry?: { definitions: ToolDefinition[]; callTool(toolCall: ToolCall['function']): Promise<string> };
  maxTurns?: number;
  /** The text that the prompt shares with those of other subtasks. */
  cacheMarks?: CacheMarks;
  turnStatistics?: TurnStatistics;
  /** Runs after `validateOutput` accepts an output. */
  checkArtifacts?: () => Promise<ValidationFailure | undefined>;
  logTranscript?: (kind: TranscriptEntry['kind'], text: string) => void;
  /** Called with each response and its text without inline reasoning. */
  onCompletion?: (completion: Completion, output: string) => void;
}

const TEXT_VALIDATOR = new OutputValidator(undefined, '');

/** Creates an agent that accepts any non-empty text. */
export function createPlainAgent(model: string, languageModel: LanguageModel): Agent {
  return {
    model,
    languageModel: languageModel,
    extractOutput: (text) => TEXT_VALIDATOR.extractOutput(text),
    validateOutput: (text) => TEXT_VALIDATOR.validate(text, undefined),
  };
}

// A retry would stop at the same limit, and one that asks for brevity would pass off a shortened output as complete.
const TRUNCATED_MESSAGE =
  "The response was cut off at the output token limit. Raise max_tokens in the template's parameters, or in the Model's if the template has none. Reasoning counts toward it.";

/** A truncated tool call is retried once, because the model can split it into smaller calls. */
const TRUNCATED_TOOL_CALL: ValidationFailure = {
  reason: 'Truncated',
  message: TRUNCATED_MESSAGE,
  feedback: 'It was cut off at the length limit, and no tool was run. Make fewer or smaller tool calls at a time.',
};

const REASONING_ONLY: ValidationFailure = {
  reason: 'EmptyAnswer',
  message: 'The response has reasoning and no output.',
  feedback: 'It had only reasoning. End the reasoning, then give the answer.',
};

// The length of a response that is sent back to the model. It bounds the input tokens that a very long response adds.
const MAX_ECHO_LENGTH = 8000;

// Part of the last tool result, because Mistral rejects a user message directly after one.
const LAST_TURN_NOTICE = '\n\n[You have no turns left for tools. Give your final answer now.]';

function buildCorrection(
  output: string,
  { feedback }: ValidationFailure,
  providerFields?: Completion['providerFields'],
): Correction {
  return {
    text: output.slice(0, MAX_ECHO_LENGTH).toWellFormed().trim() || '(empty)',
    providerFields,
    feedback: `That answer was not accepted. ${feedback}\nAnswer again.`,
  };
}

/**
 * Runs the tool loop until an output passes validation. `rejectedOutput` is an earlier output: if it fails validation,
 * the first request already includes its feedback.
 */
export async function runAgent(
  agent: Agent,
  prompt: Message[],
  client: RetryingModelClient,
  rejectedOutput?: string,
): Promise<string> {
  const { maxTurns = Infinity, logTranscript, toolRegistry } = agent;
  const tools = toolRegistry?.definitions;
  const contextWindow = new ContextWindow(agent.languageModel.spec, tools);
  let turnCount = 0;
  let hasTruncatedToolCall = false;
  let messages: Message[] | undefined;
  let { cacheMarks } = agent;

  const requestTurn = async (turns: Message[][], correction: Message[] | undefined): Promise<TurnAction<string>> => {
    turnCount++;
    // If the correction does not fit the context window, the previous request is repeated without it.
    messages = correction
      ? (contextWindow.fit(prompt, [...turns, correction]) ?? messages ?? contextWindow.fit(prompt))
      : contextWindow.fit(prompt, turns);
    if (!messages) throw createPromptTooLongError(agent.model);
    // The context window copies the turns that it shortens, and it shortens them differently for each request.
    if (turns.length && messages[prompt.length] !== turns[0]![0]) cacheMarks = agent.cacheMarks;
    // The first request keeps the shared prefix's marks, because a provider writes entries only where they are.
    else if (
      tools &&
      (turns.length || !cacheMarks) &&
      !correction &&
      turnCount < maxTurns &&
      agent.turnStatistics?.isWorthCaching(turns.length)
    )
      cacheMarks = markConversation(messages, tools);
    const completion = await client.complete(agent.model, agent.languageModel, {
      messages,
      ...cacheMarks,
      schema: agent.schema,
      maxOutputTokens: agent.maxOutputTokens,
      tools,
    });
    const responseText = stripReasoning(completion.text, turns.length ? [...prompt, ...turns.flat()] : prompt);
    agent.onCompletion?.(completion, responseText);
    const output = agent.extractOutput(responseText);
    if (output) logTranscript?.('reply', output);
    const hasToolCalls = tools && completion.toolCalls.length > 0;
    agent.turnStatistics?.recordTurn(turns.length, Boolean(hasToolCalls));
    let failure: ValidationFailure | undefined;
    if (completion.truncated) {
      if (!hasToolCalls || hasTruncatedToolCall)
        throw new ApwaError('Truncated', TRUNCATED_MESSAGE, output.slice(0, MAX_DETAIL_LENGTH));
      hasTruncatedToolCall = true;
      failure = TRUNCATED_TOOL_CALL;
    } else if (!hasToolCalls) {
      failure =
        completion.text && !responseText
          ? REASONING_ONLY
          : (agent.validateOutput(output) ?? (agent.checkArtifacts && (await agent.checkArtifacts())));
      if (!failure) return { kind: 'finish', output };
    }
    contextWindow.calibrate(messages, completion.tokens?.input);
    const { text, toolCalls, providerFields } = completion;
    if (failure) {
      logTranscript?.('note', `Not accepted. ${failure.feedback}`);
      if (!client.consumeRetry())
        throw new ApwaError(failure.reason, failure.message, output.slice(0, MAX_DETAIL_LENGTH));
      // Providers require their fields only in a conversation with tools, and some reject them in any other.
      return { kind: 'correct', ...buildCorrection(output, failure, tools && providerFields) };
    }
    if (turnCount >= maxTurns)
      throw new ApwaError('TooManyTurns', `There was no answer in ${maxTurns} turns. Raise maxTurns.`);
    // `text` keeps its inline reasoning, because a model that reasons between tool calls continues from it.
    const resultSuffix = turnCount + 1 === maxTurns ? LAST_TURN_NOTICE : '';
    return { kind: 'callTools', text: text.toWellFormed(), providerFields, toolCalls, resultSuffix };
  };

  const callTool = async (toolCall: ToolCall['function']): Promise<string> => {
    logTranscript?.('call', `${toolCall.name} ${toolCall.arguments}`);
    const result = await toolRegistry!.callTool(toolCall);
    logTranscript?.('result', result);
    return result;
  };

  const earlierFailure = rejectedOutput && agent.validateOutput(rejectedOutput);
  const initialCorrection = earlierFailure ? buildCorrection(rejectedOutput, earlierFailure) : undefined;
  return runToolLoop({ requestTurn, callTool }, initialCorrection);
}

/** Sends one request that offers `tools`, without calling them, and returns the response as JSON. */
export async function runSingleTurn(
  agent: Agent,
  messages: Message[],
  tools: ToolDefinition[],
  client: RetryingModelClient,
): Promise<string> {
  const completion = await client.complete(agent.model, agent.languageModel, {
    messages,
    tools,
    ...markConversation(messages, tools),
  });
  const { text, toolCalls, providerFields } = completion;
  if (completion.truncated) throw new ApwaError('Truncated', TRUNCATED_MESSAGE);
  const content = agent.extractOutput(stripReasoning(text, messages));
  // Inline reasoning is kept for the next request, unless it is long enough to displace tool results.
  const fields =
    content === text || text.length > MAX_ECHO_LENGTH
      ? providerFields
      : { content: text.toWellFormed(), ...providerFields };
  return JSON.stringify({ content, toolCalls, providerFields: fields });
}
