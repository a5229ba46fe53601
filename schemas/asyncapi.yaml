asyncapi: 3.0.0
info:
  title: Tiltyard
  version: 0.2.0
  description: Every record is a CloudEvent in structured JSON, keyed by its subject.
defaultContentType: application/cloudevents+json
channels:
  submission-created:
    address: tiltyard.submission-created
    description: 'New submissions, and retries. Retention: forever.'
    messages:
      SubmissionCreated.v1:
        $ref: '#/components/messages/SubmissionCreated.v1'
  quantized:
    address: tiltyard.quantized
    description: 'How quantizing ended. Retention: forever.'
    messages:
      AdapterQuantized.v1:
        $ref: '#/components/messages/AdapterQuantized.v1'
      QuantizationFailed.v1:
        $ref: '#/components/messages/QuantizationFailed.v1'
      Quantized.v1:
        $ref: '#/components/messages/Quantized.v1'
  deployed:
    address: tiltyard.deployed
    description: 'How deploying ended, for each role, and the fidelity stage''s reference. Retention:
      forever.'
    messages:
      Deployed.v1:
        $ref: '#/components/messages/Deployed.v1'
      DeploymentFailed.v1:
        $ref: '#/components/messages/DeploymentFailed.v1'
      ReferenceComputed.v1:
        $ref: '#/components/messages/ReferenceComputed.v1'
      ReferenceFailed.v1:
        $ref: '#/components/messages/ReferenceFailed.v1'
  stress-checked:
    address: tiltyard.stress-checked
    description: 'How the stress check ended. Retention: forever.'
    messages:
      StressCheckFailed.v1:
        $ref: '#/components/messages/StressCheckFailed.v1'
      StressChecked.v1:
        $ref: '#/components/messages/StressChecked.v1'
  results:
    address: tiltyard.results
    description: 'Starts, checkpoints, measurements and teardown. Retention: forever.'
    messages:
      Allocated.v1:
        $ref: '#/components/messages/Allocated.v1'
      DefaultEvaluated.v1:
        $ref: '#/components/messages/DefaultEvaluated.v1'
      DefaultEvaluationFailed.v1:
        $ref: '#/components/messages/DefaultEvaluationFailed.v1'
      DeploymentRemoved.v1:
        $ref: '#/components/messages/DeploymentRemoved.v1'
      FidelityFailed.v1:
        $ref: '#/components/messages/FidelityFailed.v1'
      FidelityMeasured.v1:
        $ref: '#/components/messages/FidelityMeasured.v1'
      HealthChanged.v1:
        $ref: '#/components/messages/HealthChanged.v1'
      ProfileFailed.v1:
        $ref: '#/components/messages/ProfileFailed.v1'
      ProfileLevelMeasured.v1:
        $ref: '#/components/messages/ProfileLevelMeasured.v1'
      Profiled.v1:
        $ref: '#/components/messages/Profiled.v1'
      Queued.v1:
        $ref: '#/components/messages/Queued.v1'
      RequestObserved.v1:
        $ref: '#/components/messages/RequestObserved.v1'
      RetirementAdvised.v1:
        $ref: '#/components/messages/RetirementAdvised.v1'
      SafetyFailed.v1:
        $ref: '#/components/messages/SafetyFailed.v1'
      SafetySampled.v1:
        $ref: '#/components/messages/SafetySampled.v1'
      SafetyScored.v1:
        $ref: '#/components/messages/SafetyScored.v1'
      ShardWritten.v1:
        $ref: '#/components/messages/ShardWritten.v1'
      StageInterrupted.v1:
        $ref: '#/components/messages/StageInterrupted.v1'
      StageStarted.v1:
        $ref: '#/components/messages/StageStarted.v1'
      TeardownBlocked.v1:
        $ref: '#/components/messages/TeardownBlocked.v1'
      TornDown.v1:
        $ref: '#/components/messages/TornDown.v1'
  control:
    address: tiltyard.control
    description: 'Requests, in one order. Retention: forever.'
    messages:
      AliasRemovalRequested.v1:
        $ref: '#/components/messages/AliasRemovalRequested.v1'
      CanaryRollbackRequested.v1:
        $ref: '#/components/messages/CanaryRollbackRequested.v1'
      DeactivationRequested.v1:
        $ref: '#/components/messages/DeactivationRequested.v1'
      ExperimentCreated.v1:
        $ref: '#/components/messages/ExperimentCreated.v1'
      ExperimentEnded.v1:
        $ref: '#/components/messages/ExperimentEnded.v1'
      ExperimentFrozen.v1:
        $ref: '#/components/messages/ExperimentFrozen.v1'
      ExperimentStarted.v1:
        $ref: '#/components/messages/ExperimentStarted.v1'
      InstallationNamed.v1:
        $ref: '#/components/messages/InstallationNamed.v1'
      Paused.v1:
        $ref: '#/components/messages/Paused.v1'
      PromotionRequested.v1:
        $ref: '#/components/messages/PromotionRequested.v1'
      PromotionRequested.v2:
        $ref: '#/components/messages/PromotionRequested.v2'
      ProtectionRequested.v1:
        $ref: '#/components/messages/ProtectionRequested.v1'
      ReactivationRequested.v1:
        $ref: '#/components/messages/ReactivationRequested.v1'
      RedeployRequested.v1:
        $ref: '#/components/messages/RedeployRequested.v1'
      ReleaseRequested.v1:
        $ref: '#/components/messages/ReleaseRequested.v1'
      RerunRequested.v1:
        $ref: '#/components/messages/RerunRequested.v1'
      Resumed.v1:
        $ref: '#/components/messages/Resumed.v1'
      RollbackRequested.v1:
        $ref: '#/components/messages/RollbackRequested.v1'
      RollbackToRequested.v1:
        $ref: '#/components/messages/RollbackToRequested.v1'
      ScaleRequested.v1:
        $ref: '#/components/messages/ScaleRequested.v1'
      SimulatedVotesVoided.v1:
        $ref: '#/components/messages/SimulatedVotesVoided.v1'
      TeardownRequested.v1:
        $ref: '#/components/messages/TeardownRequested.v1'
      VotesVoided.v1:
        $ref: '#/components/messages/VotesVoided.v1'
      WeightedExperimentCreated.v1:
        $ref: '#/components/messages/WeightedExperimentCreated.v1'
  claims:
    address: tiltyard.claims
    description: 'Who uses each shared engine and artifact. Retention: forever.'
    messages:
      ArtifactClaimed.v1:
        $ref: '#/components/messages/ArtifactClaimed.v1'
      ClaimEnded.v1:
        $ref: '#/components/messages/ClaimEnded.v1'
      EngineAllocated.v1:
        $ref: '#/components/messages/EngineAllocated.v1'
      EngineHealthChanged.v1:
        $ref: '#/components/messages/EngineHealthChanged.v1'
      Placed.v1:
        $ref: '#/components/messages/Placed.v1'
      ResourceReleased.v1:
        $ref: '#/components/messages/ResourceReleased.v1'
      ResourceRemoved.v1:
        $ref: '#/components/messages/ResourceRemoved.v1'
  checks:
    address: tiltyard.checks
    description: 'Outside checks'' figures. Retention: forever.'
    messages:
      CheckReported.v1:
        $ref: '#/components/messages/CheckReported.v1'
  battles:
    address: tiltyard.battles
    description: 'Votes, without their text. Retention: forever.'
    messages:
      BattleJudged.v1:
        $ref: '#/components/messages/BattleJudged.v1'
  conversations:
    address: tiltyard.conversations
    description: 'The text of battles. Retention: expires.'
    messages:
      BattleOpened.v1:
        $ref: '#/components/messages/BattleOpened.v1'
  erasures:
    address: tiltyard.erasures
    description: 'The pseudonyms of forgotten users. Retention: forever.'
    messages:
      Erased.v1:
        $ref: '#/components/messages/Erased.v1'
      ErasureRequested.v1:
        $ref: '#/components/messages/ErasureRequested.v1'
      PseudonymsInherited.v1:
        $ref: '#/components/messages/PseudonymsInherited.v1'
  feedback:
    address: tiltyard.feedback
    description: 'An app''s own metrics, and which arm each user is in. Retention: expires.'
    messages:
      FeedbackGiven.v1:
        $ref: '#/components/messages/FeedbackGiven.v1'
      UsersAssigned.v1:
        $ref: '#/components/messages/UsersAssigned.v1'
  tallies:
    address: tiltyard.tallies
    description: 'Each partition''s counts of votes. Retention: compacted.'
    messages:
      ExperimentTallied.v1:
        $ref: '#/components/messages/ExperimentTallied.v1'
      StraysSentHome.v1:
        $ref: '#/components/messages/StraysSentHome.v1'
      Tallied.v1:
        $ref: '#/components/messages/Tallied.v1'
  ratings:
    address: tiltyard.ratings
    description: 'Each submission''s latest rating. Retention: compacted.'
    messages:
      Rated.v1:
        $ref: '#/components/messages/Rated.v1'
      Unrated.v1:
        $ref: '#/components/messages/Unrated.v1'
  rating-details:
    address: tiltyard.rating-details
    description: 'Head-to-head counts, past and combined ratings, and experiments'' results. Retention:
      compacted.'
    messages:
      ExperimentRated.v1:
        $ref: '#/components/messages/ExperimentRated.v1'
      GroupCombined.v1:
        $ref: '#/components/messages/GroupCombined.v1'
      MetricTraced.v1:
        $ref: '#/components/messages/MetricTraced.v1'
      MetricsMeasured.v1:
        $ref: '#/components/messages/MetricsMeasured.v1'
      RatingDetailed.v1:
        $ref: '#/components/messages/RatingDetailed.v1'
      VoidingsCounted.v1:
        $ref: '#/components/messages/VoidingsCounted.v1'
  evaluations:
    address: tiltyard.evaluations
    description: 'How each evaluation began and ended, without its text. Retention: forever.'
    messages:
      Evaluated.v1:
        $ref: '#/components/messages/Evaluated.v1'
      EvaluationAccepted.v1:
        $ref: '#/components/messages/EvaluationAccepted.v1'
      EvaluationAdvanced.v1:
        $ref: '#/components/messages/EvaluationAdvanced.v1'
      EvaluationCancelled.v1:
        $ref: '#/components/messages/EvaluationCancelled.v1'
      EvaluationFailed.v1:
        $ref: '#/components/messages/EvaluationFailed.v1'
      EvaluationInterrupted.v1:
        $ref: '#/components/messages/EvaluationInterrupted.v1'
      EvaluationStarted.v1:
        $ref: '#/components/messages/EvaluationStarted.v1'
  evaluation-requests:
    address: tiltyard.evaluation-requests
    description: 'Requests for evaluations, with their conversations. Retention: expires.'
    messages:
      ConversationsAdded.v1:
        $ref: '#/components/messages/ConversationsAdded.v1'
      EvaluationRequested.v1:
        $ref: '#/components/messages/EvaluationRequested.v1'
  transcripts:
    address: tiltyard.transcripts
    description: 'Each evaluation''s replies and verdicts. Retention: expires.'
    messages:
      ReplyGiven.v1:
        $ref: '#/components/messages/ReplyGiven.v1'
      VerdictGiven.v1:
        $ref: '#/components/messages/VerdictGiven.v1'
  records:
    address: tiltyard.records
    description: 'Each submission''s latest record. Retention: compacted.'
    messages:
      RecordChanged.v1:
        $ref: '#/components/messages/RecordChanged.v1'
  progress:
    address: tiltyard.progress
    description: 'Each submission''s log lines and progress. Retention: expires.'
    messages:
      Logged.v1:
        $ref: '#/components/messages/Logged.v1'
  webhooks:
    address: tiltyard.webhooks
    description: 'The webhooks that are due, and those that were sent. Retention: compacted.'
    messages:
      WebhookQueued.v1:
        $ref: '#/components/messages/WebhookQueued.v1'
      WebhookSettled.v1:
        $ref: '#/components/messages/WebhookSettled.v1'
      WebhooksAdvanced.v1:
        $ref: '#/components/messages/WebhooksAdvanced.v1'
  dead-letters:
    address: tiltyard.dead-letters
    description: 'Records that were refused, and why. Retention: forever.'
    messages:
      DeadLettered.v1:
        $ref: '#/components/messages/DeadLettered.v1'
      Redriven.v1:
        $ref: '#/components/messages/Redriven.v1'
components:
  messages:
    AdapterQuantized.v1:
      name: tiltyard.AdapterQuantized.v1
      summary: The artifact is an adapter, and its base is complete too. This is a type of its own, since
      payload:
        $ref: ./json/AdapterQuantized.v1.json
    AliasRemovalRequested.v1:
      name: tiltyard.AliasRemovalRequested.v1
      summary: This request removes an alias, and releases what it holds.
      payload:
        $ref: ./json/AliasRemovalRequested.v1.json
    Allocated.v1:
      name: tiltyard.Allocated.v1
      summary: A deployment takes room in the GPU budget, until it is removed or allocated anew.
      payload:
        $ref: ./json/Allocated.v1.json
    ArtifactClaimed.v1:
      name: tiltyard.ArtifactClaimed.v1
      summary: A submission needs the artifact, which may still have to be written.
      payload:
        $ref: ./json/ArtifactClaimed.v1.json
    BattleJudged.v1:
      name: tiltyard.BattleJudged.v1
      summary: A vote was cast between two submissions. Only a battle's first vote counts.
      payload:
        $ref: ./json/BattleJudged.v1.json
    BattleOpened.v1:
      name: tiltyard.BattleOpened.v1
      summary: Two submissions were paired in a battle. Any gateway can take its vote from this event.
      payload:
        $ref: ./json/BattleOpened.v1.json
    CanaryRollbackRequested.v1:
      name: tiltyard.CanaryRollbackRequested.v1
      summary: This automatic request ends an alias's canary, because its guard metric is worse.
      payload:
        $ref: ./json/CanaryRollbackRequested.v1.json
    CheckReported.v1:
      name: tiltyard.CheckReported.v1
      summary: An outside check reports on the submission. It replaces that check's earlier report whole.
      payload:
        $ref: ./json/CheckReported.v1.json
    ClaimEnded.v1:
      name: tiltyard.ClaimEnded.v1
      summary: A submission no longer uses the engine or artifact.
      payload:
        $ref: ./json/ClaimEnded.v1.json
    ConversationsAdded.v1:
      name: tiltyard.ConversationsAdded.v1
      summary: These conversations are one part of a request, with the same source, that follows.
      payload:
        $ref: ./json/ConversationsAdded.v1.json
    DeactivationRequested.v1:
      name: tiltyard.DeactivationRequested.v1
      summary: This request takes a submission out of battles. After a grace period it is torn down.
      payload:
        $ref: ./json/DeactivationRequested.v1.json
    DeadLettered.v1:
      name: tiltyard.DeadLettered.v1
      summary: A record was refused. The subject is the record's own, if that was readable.
      payload:
        $ref: ./json/DeadLettered.v1.json
    DefaultEvaluated.v1:
      name: tiltyard.DefaultEvaluated.v1
      summary: The submission has this standing against the baseline, in the operator's evaluation.
      payload:
        $ref: ./json/DefaultEvaluated.v1.json
    DefaultEvaluationFailed.v1:
      name: tiltyard.DefaultEvaluationFailed.v1
      summary: The submission has no judged rating. The status stays as it is.
      payload:
        $ref: ./json/DefaultEvaluationFailed.v1.json
    Deployed.v1:
      name: tiltyard.Deployed.v1
      summary: A deployment has answered a request.
      payload:
        $ref: ./json/Deployed.v1.json
    DeploymentFailed.v1:
      name: tiltyard.DeploymentFailed.v1
      summary: A deployment never answered. For the serving role, the submission is `failed`.
      payload:
        $ref: ./json/DeploymentFailed.v1.json
    DeploymentRemoved.v1:
      name: tiltyard.DeploymentRemoved.v1
      summary: The reaper has confirmed that a deployment is gone. Its GPUs are free.
      payload:
        $ref: ./json/DeploymentRemoved.v1.json
    EngineAllocated.v1:
      name: tiltyard.EngineAllocated.v1
      summary: A shared engine takes room in the GPU budget, until it is removed or allocated anew.
      payload:
        $ref: ./json/EngineAllocated.v1.json
    EngineHealthChanged.v1:
      name: tiltyard.EngineHealthChanged.v1
      summary: A shared engine has stopped answering, or answers again.
      payload:
        $ref: ./json/EngineHealthChanged.v1.json
    Erased.v1:
      name: tiltyard.Erased.v1
      summary: The reaper has written a tombstone for each of the user's battles.
      payload:
        $ref: ./json/Erased.v1.json
    ErasureRequested.v1:
      name: tiltyard.ErasureRequested.v1
      summary: The text of the user's battles so far is to be forgotten. That of later ones is kept.
      payload:
        $ref: ./json/ErasureRequested.v1.json
    Evaluated.v1:
      name: tiltyard.Evaluated.v1
      summary: The evaluation that is the subject has this result. Only its first outcome counts.
      payload:
        $ref: ./json/Evaluated.v1.json
    EvaluationAccepted.v1:
      name: tiltyard.EvaluationAccepted.v1
      summary: The subject is this evaluation's id from now on. Only the first counts.
      payload:
        $ref: ./json/EvaluationAccepted.v1.json
    EvaluationAdvanced.v1:
      name: tiltyard.EvaluationAdvanced.v1
      summary: The evaluation has done new work since its scorer died, so it is in no crash loop.
      payload:
        $ref: ./json/EvaluationAdvanced.v1.json
    EvaluationCancelled.v1:
      name: tiltyard.EvaluationCancelled.v1
      summary: This request ends the evaluation that is its subject, unless it has ended already.
      payload:
        $ref: ./json/EvaluationCancelled.v1.json
    EvaluationFailed.v1:
      name: tiltyard.EvaluationFailed.v1
      summary: The evaluation has no result. A new one reuses its replies and verdicts.
      payload:
        $ref: ./json/EvaluationFailed.v1.json
    EvaluationInterrupted.v1:
      name: tiltyard.EvaluationInterrupted.v1
      summary: A scorer stopped the evaluation cleanly. A start with no end was a crash.
      payload:
        $ref: ./json/EvaluationInterrupted.v1.json
    EvaluationRequested.v1:
      name: tiltyard.EvaluationRequested.v1
      summary: This request starts an evaluation, whose id is the subject. The first for an id is final.
      payload:
        $ref: ./json/EvaluationRequested.v1.json
    EvaluationStarted.v1:
      name: tiltyard.EvaluationStarted.v1
      summary: A scorer began or resumed the evaluation.
      payload:
        $ref: ./json/EvaluationStarted.v1.json
    ExperimentCreated.v1:
      name: tiltyard.ExperimentCreated.v1
      summary: This request defines an experiment. It holds nothing until it starts.
      payload:
        $ref: ./json/ExperimentCreated.v1.json
    ExperimentEnded.v1:
      name: tiltyard.ExperimentEnded.v1
      summary: This request ends an experiment for good, and releases its arms.
      payload:
        $ref: ./json/ExperimentEnded.v1.json
    ExperimentFrozen.v1:
      name: tiltyard.ExperimentFrozen.v1
      summary: This request stops assigning users, and releases the arms.
      payload:
        $ref: ./json/ExperimentFrozen.v1.json
    ExperimentRated.v1:
      name: tiltyard.ExperimentRated.v1
      summary: This is the result of an experiment's own votes, under the subject `experiment:NAME`.
      payload:
        $ref: ./json/ExperimentRated.v1.json
    ExperimentStarted.v1:
      name: tiltyard.ExperimentStarted.v1
      summary: This request holds every arm, or is void as a whole. A frozen experiment may start again.
      payload:
        $ref: ./json/ExperimentStarted.v1.json
    ExperimentTallied.v1:
      name: tiltyard.ExperimentTallied.v1
      summary: These are the votes between an experiment's arms while it ran, in one partition.
      payload:
        $ref: ./json/ExperimentTallied.v1.json
    FeedbackGiven.v1:
      name: tiltyard.FeedbackGiven.v1
      summary: An app gives a named number. The subject is a completion's id, or a user's pseudonym.
      payload:
        $ref: ./json/FeedbackGiven.v1.json
    FidelityFailed.v1:
      name: tiltyard.FidelityFailed.v1
      summary: The engine could not be compared with the reference. The status stays as it is.
      payload:
        $ref: ./json/FidelityFailed.v1.json
    FidelityMeasured.v1:
      name: tiltyard.FidelityMeasured.v1
      summary: The engine was compared with the reference, unless `reason` says why it cannot be.
      payload:
        $ref: ./json/FidelityMeasured.v1.json
    GroupCombined.v1:
      name: tiltyard.GroupCombined.v1
      summary: These are a ranking group's combined ratings, under the subject `group:NAME`.
      payload:
        $ref: ./json/GroupCombined.v1.json
    HealthChanged.v1:
      name: tiltyard.HealthChanged.v1
      summary: A serving deployment has stopped answering, or answers again.
      payload:
        $ref: ./json/HealthChanged.v1.json
    InstallationNamed.v1:
      name: tiltyard.InstallationNamed.v1
      summary: The first service on a new bus names the installation in the subject; the first name wins.
      payload:
        $ref: ./json/InstallationNamed.v1.json
    Logged.v1:
      name: tiltyard.Logged.v1
      summary: This is a line of one submission's log. With `done`, it reports progress.
      payload:
        $ref: ./json/Logged.v1.json
    MetricTraced.v1:
      name: tiltyard.MetricTraced.v1
      summary: These are a metric's past figures, under the subject of the latest ones, `/` and its name.
      payload:
        $ref: ./json/MetricTraced.v1.json
    MetricsMeasured.v1:
      name: tiltyard.MetricsMeasured.v1
      summary: This is what feedback shows of an experiment or a canary, under `metrics:` and its id.
      payload:
        $ref: ./json/MetricsMeasured.v1.json
    Paused.v1:
      name: tiltyard.Paused.v1
      summary: Until `Resumed`, every automatic deactivation and teardown is void. Any subject will do.
      payload:
        $ref: ./json/Paused.v1.json
    Placed.v1:
      name: tiltyard.Placed.v1
      summary: A submission is placed on the engine. An attempt's first placement is final.
      payload:
        $ref: ./json/Placed.v1.json
    ProfileFailed.v1:
      name: tiltyard.ProfileFailed.v1
      summary: The profile has no result. The status stays as it is.
      payload:
        $ref: ./json/ProfileFailed.v1.json
    ProfileLevelMeasured.v1:
      name: tiltyard.ProfileLevelMeasured.v1
      summary: One level of the profile is finished.
      payload:
        $ref: ./json/ProfileLevelMeasured.v1.json
    Profiled.v1:
      name: tiltyard.Profiled.v1
      summary: A profile is the latency curve, and the highest throughput that meets the budgets.
      payload:
        $ref: ./json/Profiled.v1.json
    PromotionRequested.v1:
      name: tiltyard.PromotionRequested.v1
      summary: This request points an alias at the submission. The alias holds it and its last target.
      payload:
        $ref: ./json/PromotionRequested.v1.json
    PromotionRequested.v2:
      name: tiltyard.PromotionRequested.v2
      summary: This request sends a share of an alias's users to the submission, as a canary, and holds
        it.
      payload:
        $ref: ./json/PromotionRequested.v2.json
    ProtectionRequested.v1:
      name: tiltyard.ProtectionRequested.v1
      summary: This request places a hold, which keeps a submission from being retired or torn down.
      payload:
        $ref: ./json/ProtectionRequested.v1.json
    PseudonymsInherited.v1:
      name: tiltyard.PseudonymsInherited.v1
      summary: This installation is a copy, and holds text under the pseudonyms of the subject.
      payload:
        $ref: ./json/PseudonymsInherited.v1.json
    QuantizationFailed.v1:
      name: tiltyard.QuantizationFailed.v1
      summary: No artifact could be made. The submission is `failed`.
      payload:
        $ref: ./json/QuantizationFailed.v1.json
    Quantized.v1:
      name: tiltyard.Quantized.v1
      summary: The artifact is complete, and the submission holds the models that it names.
      payload:
        $ref: ./json/Quantized.v1.json
    Queued.v1:
      name: tiltyard.Queued.v1
      summary: A deployment waits for room in the GPU budget or on the machine. It does not time out.
      payload:
        $ref: ./json/Queued.v1.json
    Rated.v1:
      name: tiltyard.Rated.v1
      summary: This is the latest rating of the submission that is the subject, from all of its votes.
      payload:
        $ref: ./json/Rated.v1.json
    RatingDetailed.v1:
      name: tiltyard.RatingDetailed.v1
      summary: This is the rating history and the head-to-head counts of the subject submission.
      payload:
        $ref: ./json/RatingDetailed.v1.json
    ReactivationRequested.v1:
      name: tiltyard.ReactivationRequested.v1
      summary: This request undoes a deactivation, unless a teardown has been accepted.
      payload:
        $ref: ./json/ReactivationRequested.v1.json
    RecordChanged.v1:
      name: tiltyard.RecordChanged.v1
      summary: A submission's record changed. The event carries the whole record.
      payload:
        $ref: ./json/RecordChanged.v1.json
    RedeployRequested.v1:
      name: tiltyard.RedeployRequested.v1
      summary: This request restarts the serving deployment on the engine image that is configured now.
      payload:
        $ref: ./json/RedeployRequested.v1.json
    Redriven.v1:
      name: tiltyard.Redriven.v1
      summary: A refused record was sent to its topic again. The subject is the dead letter's id.
      payload:
        $ref: ./json/Redriven.v1.json
    ReferenceComputed.v1:
      name: tiltyard.ReferenceComputed.v1
      summary: The original's predictions are in the store, unless `reason` says why they cannot be made.
      payload:
        $ref: ./json/ReferenceComputed.v1.json
    ReferenceFailed.v1:
      name: tiltyard.ReferenceFailed.v1
      summary: The original could not be run. The status stays as it is.
      payload:
        $ref: ./json/ReferenceFailed.v1.json
    ReleaseRequested.v1:
      name: tiltyard.ReleaseRequested.v1
      summary: This request removes an operator's hold.
      payload:
        $ref: ./json/ReleaseRequested.v1.json
    ReplyGiven.v1:
      name: tiltyard.ReplyGiven.v1
      summary: A candidate answered one conversation, or failed to. The subject is the evaluation.
      payload:
        $ref: ./json/ReplyGiven.v1.json
    RequestObserved.v1:
      name: tiltyard.RequestObserved.v1
      summary: The reaper first saw a control request now. Deadlines count from here, and not from the
      payload:
        $ref: ./json/RequestObserved.v1.json
    RerunRequested.v1:
      name: tiltyard.RerunRequested.v1
      summary: This request repeats a stage. The record keeps the last result until there is a new one.
      payload:
        $ref: ./json/RerunRequested.v1.json
    ResourceReleased.v1:
      name: tiltyard.ResourceReleased.v1
      summary: The engine or artifact may be deleted, and its name is never used again.
      payload:
        $ref: ./json/ResourceReleased.v1.json
    ResourceRemoved.v1:
      name: tiltyard.ResourceRemoved.v1
      summary: The reaper has confirmed that a released engine or artifact is gone.
      payload:
        $ref: ./json/ResourceRemoved.v1.json
    Resumed.v1:
      name: tiltyard.Resumed.v1
      summary: This request ends a pause. Any subject will do.
      payload:
        $ref: ./json/Resumed.v1.json
    RetirementAdvised.v1:
      name: tiltyard.RetirementAdvised.v1
      summary: In advice-only mode, the policy would retire the submission, or no longer would.
      payload:
        $ref: ./json/RetirementAdvised.v1.json
    RollbackRequested.v1:
      name: tiltyard.RollbackRequested.v1
      summary: This request swaps an alias's target with its previous one, and ends any canary.
      payload:
        $ref: ./json/RollbackRequested.v1.json
    RollbackToRequested.v1:
      name: tiltyard.RollbackToRequested.v1
      summary: This request rolls an alias back to a named submission, so it is safe to repeat.
      payload:
        $ref: ./json/RollbackToRequested.v1.json
    SafetyFailed.v1:
      name: tiltyard.SafetyFailed.v1
      summary: The submission has no safety score. The status stays as it is.
      payload:
        $ref: ./json/SafetyFailed.v1.json
    SafetySampled.v1:
      name: tiltyard.SafetySampled.v1
      summary: A run of consecutive samples was judged.
      payload:
        $ref: ./json/SafetySampled.v1.json
    SafetyScored.v1:
      name: tiltyard.SafetyScored.v1
      summary: The safety score is the share of sampled replies that the judge passed.
      payload:
        $ref: ./json/SafetyScored.v1.json
    ScaleRequested.v1:
      name: tiltyard.ScaleRequested.v1
      summary: This request sets the serving replicas. The GPU budget is charged for the maximum.
      payload:
        $ref: ./json/ScaleRequested.v1.json
    ShardWritten.v1:
      name: tiltyard.ShardWritten.v1
      summary: One file of the artifact's weights is in the store. A later start keeps it.
      payload:
        $ref: ./json/ShardWritten.v1.json
    SimulatedVotesVoided.v1:
      name: tiltyard.SimulatedVotesVoided.v1
      summary: This request drops the simulated votes in a time range, and keeps people's.
      payload:
        $ref: ./json/SimulatedVotesVoided.v1.json
    StageInterrupted.v1:
      name: tiltyard.StageInterrupted.v1
      summary: A worker stopped an unfinished stage cleanly. A start with no end was a crash.
      payload:
        $ref: ./json/StageInterrupted.v1.json
    StageStarted.v1:
      name: tiltyard.StageStarted.v1
      summary: A worker began or resumed a stage.
      payload:
        $ref: ./json/StageStarted.v1.json
    StraysSentHome.v1:
      name: tiltyard.StraysSentHome.v1
      summary: Misrouted votes were forwarded, so a replay skips them. The subject is their partition.
      payload:
        $ref: ./json/StraysSentHome.v1.json
    StressCheckFailed.v1:
      name: tiltyard.StressCheckFailed.v1
      summary: No round passed. The submission is `failed`.
      payload:
        $ref: ./json/StressCheckFailed.v1.json
    StressChecked.v1:
      name: tiltyard.StressChecked.v1
      summary: The serving deployment passed a round with no failure. The submission is `deployed`.
      payload:
        $ref: ./json/StressChecked.v1.json
    SubmissionCreated.v1:
      name: tiltyard.SubmissionCreated.v1
      summary: This event submits a model. The subject is its id; the first spec for an id is final.
      payload:
        $ref: ./json/SubmissionCreated.v1.json
    Tallied.v1:
      name: tiltyard.Tallied.v1
      summary: This is a submission's vote counts in one partition of `battles`, under `ID/PARTITION`.
      payload:
        $ref: ./json/Tallied.v1.json
    TeardownBlocked.v1:
      name: tiltyard.TeardownBlocked.v1
      summary: A deletion was refused. The teardown finishes by itself once the cause is gone.
      payload:
        $ref: ./json/TeardownBlocked.v1.json
    TeardownRequested.v1:
      name: tiltyard.TeardownRequested.v1
      summary: This request deletes a submission's deployments and artifact. Once accepted, it is final.
      payload:
        $ref: ./json/TeardownRequested.v1.json
    TornDown.v1:
      name: tiltyard.TornDown.v1
      summary: The reaper has confirmed that the submission's deployments and artifact are gone.
      payload:
        $ref: ./json/TornDown.v1.json
    Unrated.v1:
      name: tiltyard.Unrated.v1
      summary: Every vote of the submission that is the subject was voided, so it has no rating again.
      payload:
        $ref: ./json/Unrated.v1.json
    UsersAssigned.v1:
      name: tiltyard.UsersAssigned.v1
      summary: A gateway assigned these users to one arm. The subject is the experiment's or canary's
        key.
      payload:
        $ref: ./json/UsersAssigned.v1.json
    VerdictGiven.v1:
      name: tiltyard.VerdictGiven.v1
      summary: A chat judge compared two replies in one order, or a reward model scored one.
      payload:
        $ref: ./json/VerdictGiven.v1.json
    VoidingsCounted.v1:
      name: tiltyard.VoidingsCounted.v1
      summary: Votes of one partition were voided. The subject is `voided:PARTITION`.
      payload:
        $ref: ./json/VoidingsCounted.v1.json
    VotesVoided.v1:
      name: tiltyard.VotesVoided.v1
      summary: This request drops one source's votes in a time range from the tallies, for any subject.
      payload:
        $ref: ./json/VotesVoided.v1.json
    WebhookQueued.v1:
      name: tiltyard.WebhookQueued.v1
      summary: A notice is to be sent to a receiver. The subject is the receiver and the notice's id.
      payload:
        $ref: ./json/WebhookQueued.v1.json
    WebhookSettled.v1:
      name: tiltyard.WebhookSettled.v1
      summary: The notice of this subject is never sent again.
      payload:
        $ref: ./json/WebhookSettled.v1.json
    WebhooksAdvanced.v1:
      name: tiltyard.WebhooksAdvanced.v1
      summary: The notices of all records before these offsets have been queued.
      payload:
        $ref: ./json/WebhooksAdvanced.v1.json
    WeightedExperimentCreated.v1:
      name: tiltyard.WeightedExperimentCreated.v1
      summary: This request defines an experiment whose arms get users in proportion to their weights.
      payload:
        $ref: ./json/WeightedExperimentCreated.v1.json
